#include "worker/core/pace.h"

#include <math.h>

double pace_work(const struct pace *pace, int32_t position, int32_t count) {
    return count * (1 + (position + count / 2.0) / pace->attention_tokens);
}

double pace_tokens(const struct pace *pace, int32_t position, double work) {
    double depth = pace->attention_tokens + position;
    double area = 2 * work * pace->attention_tokens;
    return area / (sqrt(depth * depth + area) + depth); // The quadratic's root, without cancelling.
}

void pace_learn(struct pace *pace, double work, int64_t duration_ns, int64_t budget_ns) {
    double measured_ns = fmax((double)duration_ns, 1) / work;
    // A short step is mostly the fixed cost of reading the weights, so it only bounds the rate.
    if (measured_ns > pace->token_ns && duration_ns < budget_ns / 2) {
        return;
    }
    // The geometric mean, so that one stalled step is soon forgotten.
    pace->token_ns = sqrt(pace->token_ns * measured_ns);
}
