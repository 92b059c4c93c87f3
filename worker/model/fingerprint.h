// The digest of a model's weights, as they lie on the device.
#pragma once

#include "worker/model/catalog.h"

// Sets weights->fingerprint and weights->own_fingerprint, after the queue's other work.
enum status fingerprint_weights(struct device *device, struct queue *queue,
                                const struct catalog *catalog, struct weights *weights,
                                struct error *error);
