// Times a stretch of a queue's work where the host cannot, as inside a recording.
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct stopwatch {
    uint64_t total_ns;
    uint64_t started_ns;
};

struct stopwatch_args {
    struct stopwatch *watch;
    bool stops; // Adds the time since it was started.
};
