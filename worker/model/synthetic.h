// Seeded weights for benchmarks: gates of the real size, and tokens spread over all the experts.
#pragma once

#include "worker/model/catalog.h"

// Fills the catalog's pieces in `memory`, alike on every back end.
enum status synthetic_fill(struct device *device, struct queue *queue,
                           const struct catalog *catalog, char *memory, struct error *error);
