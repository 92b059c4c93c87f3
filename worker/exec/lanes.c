#include "worker/exec/lanes.h"

#include <string.h>

bool lane_is_plain(const struct plan_lane *lane) {
    const struct sampling *sampling = &lane->sampling;
    bool withholds = lane->stop_count > 0 && sampling->min_position > lane->token_count;
    return lane->bias_count == 0 && !withholds && sampling->repetition_penalty == 1 &&
           sampling->presence_penalty == 0 && sampling->frequency_penalty == 0;
}

void lane_describe(const struct plan_lane *lane, int32_t vocab, struct token_state *states) {
    memset(states, 0, vocab * sizeof *states);
    for (int32_t i = 0; i < lane->prompt_tokens; i++) {
        states[lane->tokens[i]].marks |= TOKEN_IN_PROMPT;
    }
    for (int32_t i = lane->prompt_tokens; i < lane->token_count; i++) {
        states[lane->tokens[i]].marks++;
    }
    for (int32_t i = 0; i < lane->bias_count; i++) {
        states[lane->biases[i].token].bias = lane->biases[i].bias;
    }
    for (int32_t i = 0; i < lane->stop_count; i++) {
        states[lane->stop_tokens[i]].marks |= TOKEN_STOPS;
    }
}
