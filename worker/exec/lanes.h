// What a sampling lane must know of each token when it is given to a sequence.
#pragma once

#include "worker/exec/plan.h"

// Whether the lane's token states may all be zero.
bool lane_is_plain(const struct plan_lane *lane);

void lane_describe(const struct plan_lane *lane, int32_t vocab, struct token_state *states);
