// Predicts how long prefill takes, from the steps measured so far. Work is counted in tokens at the
// start of a prompt; a deeper token counts for more, because it attends to those before it.
#pragma once

#include <stdint.h>

struct pace {
    double token_ns;
    double attention_tokens;
};

double pace_work(const struct pace *pace, int32_t position, int32_t count);

// How many tokens from `position` on make that much work.
double pace_tokens(const struct pace *pace, int32_t position, double work);

void pace_learn(struct pace *pace, double work, int64_t duration_ns, int64_t budget_ns);
