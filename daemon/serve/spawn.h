// Running deltad-worker, which lies beside this program.
#pragma once

#include <sys/types.h>

#include "daemon/serve/layout.h"
#include "daemon/serve/options.h"

// The program's path and `flags`: the start of a worker's command line.
enum status spawn_command(const struct words *flags, struct words *command, struct error *error);

// The child dies with us, and has a process group of its own, so that a Ctrl-C reaches it only
// through us. `output` becomes its standard output. On the main thread.
enum status spawn_start(const struct words *command, int output, pid_t *pid, struct error *error);

// "exited with status 1", for free().
char *spawn_describe_end(int wait_status);

// Also sets the weights of a worker in `pool`. STATUS_CANCELLED means that the worker has logged
// the cause itself.
enum status spawn_probe(const struct words *flags, struct devices *devices,
                        struct pool_layout *pool, struct error *error);
