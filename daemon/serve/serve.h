#pragma once

#include "daemon/serve/options.h"

// Runs the coordinator, its fronts and its local workers until a signal or a failure ends them.
// STATUS_CANCELLED is a failure whose cause has been logged already.
enum status serve_run(const struct serve_options *options, struct error *error);
