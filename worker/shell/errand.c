#include "worker/shell/errand.h"

#include <stdlib.h>

#include "common/alloc.h"

static Deltad__Pipeline__Row *write_row(const struct plan_row *row) {
    Deltad__Pipeline__Row message = DELTAD__PIPELINE__ROW__INIT;
    message.position = row->position;
    message.slot_in = row->slot_in;
    message.slot_out = row->slot_out;
    message.pages = (int32_t *)row->pages;
    message.n_pages = CEIL_DIV(row->position + row->count, PAGE_TOKENS);
    message.tokens = (int32_t *)row->tokens;
    message.n_tokens = row->count;
    return alloc_copy(&message, 1, sizeof message);
}

static Deltad__Pipeline__PageCopy *write_page_copy(struct plan_page_copy copy) {
    Deltad__Pipeline__PageCopy message = DELTAD__PIPELINE__PAGE_COPY__INIT;
    message.from = copy.from;
    message.to = copy.to;
    message.tokens = copy.tokens;
    return alloc_copy(&message, 1, sizeof message);
}

Deltad__Pipeline__Step *errand_write_step(const struct plan *plan) {
    Deltad__Pipeline__Step step = DELTAD__PIPELINE__STEP__INIT;
    step.n_rows = plan->row_count;
    step.rows = alloc_array(step.n_rows, sizeof(Deltad__Pipeline__Row *));
    for (size_t i = 0; i < step.n_rows; i++) {
        step.rows[i] = write_row(&plan->rows[i]);
    }
    step.n_page_copies = plan->page_copy_count;
    step.page_copies = alloc_array(step.n_page_copies, sizeof(Deltad__Pipeline__PageCopy *));
    for (size_t i = 0; i < step.n_page_copies; i++) {
        step.page_copies[i] = write_page_copy(plan->page_copies[i]);
    }
    return alloc_copy(&step, 1, sizeof step);
}

void errand_free_step(Deltad__Pipeline__Step *step) {
    for (size_t i = 0; i < step->n_rows; i++) {
        free(step->rows[i]);
    }
    for (size_t i = 0; i < step->n_page_copies; i++) {
        free(step->page_copies[i]);
    }
    free(step->rows);
    free(step->page_copies);
    free(step);
}

Deltad__Pipeline__Place errand_write_place(const struct place *place) {
    Deltad__Pipeline__Place message = DELTAD__PIPELINE__PLACE__INIT;
    message.tier = place->tier;
    message.slot = place->slot;
    message.pages = (int32_t *)place->pages;
    message.n_pages = CEIL_DIV(place->tokens, PAGE_TOKENS);
    message.first_page = place->first_page;
    message.tokens = place->tokens;
    return message;
}

static bool is_below(int64_t value, int64_t end) {
    return value >= 0 && value < end;
}

static bool all_below(const int32_t *values, size_t count, int32_t end) {
    bool below = true;
    for (size_t i = 0; i < count; i++) {
        below &= is_below(values[i], end);
    }
    return below;
}

static bool pages_cover(const struct engine *engine, enum tier tier, const int32_t *pages,
                        size_t count, int64_t tokens) {
    return is_below(tokens, engine->plan.context_tokens + 1) &&
           (int64_t)count == CEIL_DIV(tokens, PAGE_TOKENS) &&
           all_below(pages, count, engine->plan.sizes[tier].pages);
}

static bool step_is_valid(const struct engine *engine, const Deltad__Pipeline__Step *step) {
    struct tier_size size = engine->plan.sizes[TIER_DEVICE];
    bool valid = step->n_rows > 0 && step->n_rows <= (size_t)engine->plan.lanes;
    size_t tokens = 0;
    for (size_t i = 0; i < step->n_rows; i++) {
        const Deltad__Pipeline__Row *row = step->rows[i];
        tokens += row->n_tokens;
        valid &= row->n_tokens > 0 && row->position >= 0 && is_below(row->slot_out, size.slots) &&
                 (row->slot_in == NO_SLOT || is_below(row->slot_in, size.slots)) &&
                 all_below(row->tokens, row->n_tokens, engine->config.vocab) &&
                 pages_cover(engine, TIER_DEVICE, row->pages, row->n_pages,
                             row->position + (int64_t)row->n_tokens);
    }
    for (size_t i = 0; i < step->n_page_copies; i++) {
        const Deltad__Pipeline__PageCopy *copy = step->page_copies[i];
        valid &= is_below(copy->from, size.pages) && is_below(copy->to, size.pages) &&
                 is_below(copy->tokens, PAGE_TOKENS);
    }
    return valid && tokens <= (size_t)engine->step_tokens;
}

static struct plan_row read_row(const Deltad__Pipeline__Row *row) {
    int32_t *block = alloc_resize(NULL, row->n_pages + row->n_tokens, sizeof *block);
    return (struct plan_row){
        .count = (int32_t)row->n_tokens,
        .position = row->position,
        .slot_in = row->slot_in,
        .slot_out = row->slot_out,
        .pages = memcpy(block, row->pages, row->n_pages * sizeof *block),
        .tokens = memcpy(block + row->n_pages, row->tokens, row->n_tokens * sizeof *block),
        .lanes = block, // There are none, but this is what plan_free releases.
    };
}

struct plan *errand_read_step(const struct engine *engine, const Deltad__Pipeline__Step *step) {
    if (!step_is_valid(engine, step)) {
        return NULL;
    }
    struct plan_row *rows = alloc_array(step->n_rows, sizeof *rows);
    for (size_t i = 0; i < step->n_rows; i++) {
        rows[i] = read_row(step->rows[i]);
    }
    struct plan_page_copy *copies = alloc_array(step->n_page_copies, sizeof *copies);
    for (size_t i = 0; i < step->n_page_copies; i++) {
        const Deltad__Pipeline__PageCopy *copy = step->page_copies[i];
        copies[i] = (struct plan_page_copy){copy->from, copy->to, copy->tokens};
    }
    struct plan plan = {.rows = rows,
                        .row_count = (int32_t)step->n_rows,
                        .page_copies = copies,
                        .page_copy_count = (int32_t)step->n_page_copies};
    return alloc_copy(&plan, 1, sizeof plan);
}

bool errand_read_place(const struct engine *engine, const Deltad__Pipeline__Place *message,
                       struct place *place) {
    if (message == NULL || !is_below(message->tier, TIER_COUNT)) {
        return false;
    }
    *place = (struct place){message->tier, message->slot, message->pages, message->first_page,
                            message->tokens};
    return (place->slot == NO_SLOT ||
            is_below(place->slot, engine->plan.sizes[place->tier].slots)) &&
           place->first_page >= 0 &&
           pages_cover(engine, place->tier, place->pages, message->n_pages, place->tokens);
}
