// Logit bias and penalties, as both back ends apply them.
#pragma once

#include <float.h>

#include "kernels/ops/sample.h"
#include "kernels/seeded.h"

// Finite for a finite logit, however large the penalties, unless the token is withheld.
BOTH_SIDES float penalized_logit(float logit, struct token_state state,
                                 const struct sample_job *job) {
    const struct sampling *sampling = &job->sampling;
    if ((state.marks & TOKEN_STOPS) != 0 && job->position < sampling->min_position) {
        return -INFINITY;
    }
    logit += state.bias;
    if ((state.marks & ~TOKEN_STOPS) != 0) {
        logit =
            logit > 0 ? logit / sampling->repetition_penalty : logit * sampling->repetition_penalty;
    }
    uint32_t draws = state.marks & TOKEN_COUNT_MASK;
    if (draws > 0) {
        logit -= sampling->presence_penalty + sampling->frequency_penalty * (float)draws;
    }
    return fminf(fmaxf(logit, -FLT_MAX / 2), FLT_MAX / 2);
}
