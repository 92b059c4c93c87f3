// One step's work, as the scheduler describes it: ids and tokens, no device pointers.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "common/limits.h"
#include "kernels/ops/batch.h"
#include "kernels/ops/sample.h"

struct token_bias {
    int32_t token;
    float bias;
};

// Gives a lane to a sequence. Penalties are rebuilt from the tokens.
struct plan_lane {
    struct sampling sampling;
    const int32_t *tokens; // The prompt, then what was drawn so far.
    const struct token_bias *biases;
    const int32_t *stop_tokens; // Withheld before sampling.min_position.
    int32_t lane;
    int32_t token_count;
    int32_t prompt_tokens;
    int32_t bias_count;
    int32_t stop_count;
};

// Copies the first `tokens` lines of a page, so that a fork can append to its own last page.
struct plan_page_copy {
    int32_t from;
    int32_t to;
    int32_t tokens;
};

struct plan_row {
    int32_t count;
    int32_t position;
    int32_t slot_in;
    int32_t slot_out;
    const int32_t *pages; // Covers position + count tokens.
    // NULL stands for one token: the last that lanes[0] drew, which the host may not have seen yet.
    const int32_t *tokens;
    // Each of these lanes draws from the logits that follow the row's last token.
    const int32_t *lanes;
    int32_t lane_count;
    // Prompt log-probabilities: tokens[1] to tokens[scored_count] are scored. At most `count`, so
    // `tokens` may be read one past the row.
    int32_t scored_count;
    int32_t top_count; // Alternatives listed with each draw and score.
};

// What the other ranks of a group need to know of a plan.
struct step_shape {
    int32_t tokens;
    int32_t only_decodes; // Not 0 if every row is one token that draws once.
};

// Lanes are set up first, then pages copied, then rows run. Rows may come in any order. The results
// are in row order: each row's scores, then its draws.
struct plan {
    const struct plan_lane *lanes;
    int32_t lane_count;
    const struct plan_page_copy *page_copies;
    int32_t page_copy_count;
    const struct plan_row *rows;
    int32_t row_count;
    struct step_shape shapes[LIMIT_GROUP_RANKS]; // Of each rank's plan, where experts are split.
};

static inline struct step_shape plan_shape(const struct plan *plan) {
    struct step_shape shape = {.only_decodes = true};
    for (int32_t i = 0; i < plan->row_count; i++) {
        const struct plan_row *row = &plan->rows[i];
        shape.tokens += row->count;
        shape.only_decodes &= row->count == 1 && row->lane_count == 1 && row->scored_count == 0;
    }
    return shape;
}
