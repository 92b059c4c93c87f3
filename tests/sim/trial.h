// One seed's life of a small cluster: requests and faults for a while, then calm. By its end every
// request must have ended exactly once, with the right tokens, and all memory must be back.
#pragma once

#include "tests/sim/front.h"
#include "tests/sim/node.h"

struct trial_options {
    uint64_t seed;
    bool groups;    // Workers are ranks of expert-parallel groups.
    bool pipelines; // With that, the first group is a pipeline.
    bool skip_confirmation;
    bool tracing;
};

// Sums over trials, which show that they reach what they are meant to test.
struct trial_totals {
    int64_t whole;
    int64_t poisoned;
    int64_t crowded_out; // By kept contexts.
    int64_t given_up;
    int64_t abandoned;
    struct front_counts fronts;
    struct node_counts nodes;
};

// False after a violation, which `error` then describes.
bool trial_run(struct trial_options options, struct trial_totals *totals, struct error *error);
