// Checks that a group's ranks have one checkpoint. None of them holds all of it, so ranks with
// different ones would serve a mixture. Every rank makes these calls, in the same order.
#pragma once

#include "worker/model/reads.h"

// Whether all ranks have the very same files open, which leaves nothing to compare.
bool copies_are_shared(struct rank_poll ranks, const struct checkpoint *checkpoint);

// The reads cover the checkpoint, and have run with `hashes`. An error names a rank and a tensor.
enum status copies_compare(struct rank_poll ranks, const struct catalog *catalog,
                           const struct reads *reads, struct error *error);
