// A simulated worker's device. Work touches memory only when it completes, which is as late as a
// real device could, so anything freed or lent too early shows.
#include <stdlib.h>

#include "common/alloc.h"
#include "tests/sim/node_state.h"
#include "worker/core/state.h"

struct job {
    struct node *node;
    uint64_t id;
    struct place place;
    struct place from;
};

void fake_device_open(struct node *node) {
    const struct node_config *config = &node->config;
    const struct tier_size sizes[] = {{config->slots, config->pages},
                                      {config->host_slots, config->host_pages}};
    for (enum tier tier = 0; tier < TIER_COUNT; tier++) {
        struct memory *memory = &node->tiers[tier];
        memory->slots = world_alloc(node->world, sizes[tier].slots, sizeof *memory->slots);
        memory->pages = world_alloc(node->world, sizes[tier].pages, sizeof *memory->pages);
        memset(memory->slots, UINT8_MAX, sizes[tier].slots * sizeof *memory->slots); // NaN.
    }
    node->lanes = world_alloc(node->world, config->lanes, sizeof *node->lanes);
}

void fake_device_spoil_free_memory(struct node *node) {
    for (enum tier tier = 0; tier < TIER_COUNT; tier++) {
        const struct tier_pools *pools = &node->scheduler->tiers[tier];
        for (int32_t slot = 0; slot < pools->slots.size; slot++) {
            if (pools->slots.entries[slot].references == 0) {
                node->tiers[tier].slots[slot] = world_mix(node->world->now_ns, slot);
            }
        }
        for (int32_t page = 0; page < pools->pages.size; page++) {
            node->tiers[tier].pages[page][0] += pools->pages.entries[page].references == 0;
        }
    }
}

static uint32_t *line_at(const struct node *node, const struct place *place, int32_t position) {
    return &node->tiers[place->tier]
                .pages[place->pages[position / PAGE_TOKENS]][position % PAGE_TOKENS];
}

static uint64_t attention(const struct node *node, const struct place *place) {
    uint64_t sum = 0;
    for (int32_t first = place->first_page * PAGE_TOKENS; first < place->tokens;
         first += PAGE_TOKENS) {
        const uint32_t *lines = line_at(node, place, first);
        int32_t count = MIN(PAGE_TOKENS, place->tokens - first);
        for (int32_t i = 0; i < count; i++) {
            sum += oracle_attend(lines[i], first + i);
        }
    }
    return sum;
}

uint64_t memory_digest(const struct node *node, const struct place *place) {
    uint64_t state = place->slot == NO_SLOT ? 0 : node->tiers[place->tier].slots[place->slot];
    return world_mix(state, attention(node, place));
}

void memory_copy(struct node *to_node, const struct place *to, const struct node *from_node,
                 const struct place *from) {
    if (to->slot != NO_SLOT) {
        to_node->tiers[to->tier].slots[to->slot] = from_node->tiers[from->tier].slots[from->slot];
    }
    for (int32_t first = to->first_page * PAGE_TOKENS; first < to->tokens; first += PAGE_TOKENS) {
        memmove(line_at(to_node, to, first), line_at(from_node, from, first),
                MIN(PAGE_TOKENS, to->tokens - first) * sizeof(uint32_t));
    }
}

static void set_up_lane(struct node *node, const struct plan_lane *given) {
    struct lane *lane = &node->lanes[given->lane];
    *lane = (struct lane){
        .sampling = {.seed = given->sampling.seed,
                     .penalized = given->sampling.repetition_penalty != 1,
                     .min_position = given->sampling.min_position,
                     .stop_tokens = world_copy(node->world, given->stop_tokens, given->stop_count,
                                               sizeof(int32_t)),
                     .stop_count = given->stop_count},
    };
    for (int32_t i = 0; i < given->token_count; i++) {
        lane->counts += oracle_count(given->tokens[i], i < given->prompt_tokens);
    }
}

static struct sample_result result_of(uint64_t logits, int32_t token) {
    return (struct sample_result){
        .token = token, .finite = logits != ORACLE_NAN, .logprob = oracle_logprob(logits, token)};
}

static struct sample_result *run_row(struct node *node, const struct plan_row *row,
                                     struct sample_result *results) {
    struct lane *lane = &node->lanes[row->lanes[0]];
    struct place place = {.pages = row->pages, .tokens = row->position};
    uint64_t *slots = node->tiers[TIER_DEVICE].slots;
    uint64_t state = row->slot_in == NO_SLOT ? 0 : slots[row->slot_in];
    uint64_t sum = attention(node, &place);
    for (int32_t i = 0; i < row->count; i++) {
        state = oracle_consume(state, row->tokens == NULL ? lane->token : row->tokens[i]);
        *line_at(node, &place, row->position + i) = oracle_line(state);
        sum += oracle_attend(oracle_line(state), row->position + i);
        if (row->tokens != NULL && i < row->scored_count) {
            *results++ = result_of(oracle_logits(state, sum), row->tokens[i + 1]);
        }
    }
    slots[row->slot_out] = state;
    uint64_t logits = oracle_logits(state, sum);
    lane->token = oracle_draw(logits, &lane->sampling, lane->counts, row->position + row->count);
    lane->counts += oracle_count(lane->token, false);
    *results++ = result_of(logits, lane->token);
    node->counts.computed_tokens += row->count;
    node->counts.overlapped_rows += row->tokens == NULL;
    return results;
}

static bool writes_into(const struct plan_row *writer, const struct plan_row *other) {
    bool clash = writer->slot_out == other->slot_out || writer->slot_out == other->slot_in ||
                 writer->lanes[0] == other->lanes[0];
    for (int32_t page = writer->position / PAGE_TOKENS;
         page * PAGE_TOKENS < writer->position + writer->count; page++) {
        for (int32_t i = 0; i * PAGE_TOKENS < other->position + other->count; i++) {
            clash |= other->pages[i] == writer->pages[page];
        }
    }
    return clash;
}

// The rules that the real kernels rely on.
static void check_plan(struct node *node, const struct plan *plan) {
    int32_t tokens = 0;
    for (int32_t i = 0; i < plan->row_count; i++) {
        tokens += plan->rows[i].count;
        for (int32_t j = 0; j < plan->row_count; j++) {
            if (i != j && writes_into(&plan->rows[i], &plan->rows[j])) {
                world_violate(node->world, "worker %d: two rows share memory", node->number);
            }
        }
    }
    if (plan->row_count == 0 || tokens > node->config.chunk_tokens + node->config.lanes) {
        world_violate(node->world, "worker %d: a step of %d tokens", node->number, tokens);
    }
}

void fake_device_run(struct node *node, const struct plan *plan, int64_t duration_ns) {
    check_plan(node, plan);
    for (int32_t i = 0; i < plan->lane_count; i++) {
        set_up_lane(node, &plan->lanes[i]);
    }
    for (int32_t i = 0; i < plan->page_copy_count; i++) {
        struct plan_page_copy copy = plan->page_copies[i];
        memory_copy(node, &(struct place){TIER_DEVICE, NO_SLOT, &copy.to, 0, copy.tokens}, node,
                    &(struct place){TIER_DEVICE, NO_SLOT, &copy.from, 0, copy.tokens});
    }
    size_t result_count = 0;
    for (int32_t i = 0; i < plan->row_count; i++) {
        result_count += plan->rows[i].scored_count + 1;
    }
    struct sample_result *results = alloc_array(result_count, sizeof *results);
    struct sample_result *next = results;
    for (int32_t i = 0; i < plan->row_count; i++) {
        next = run_row(node, &plan->rows[i], next);
    }
    scheduler_step_done(node->scheduler, results, duration_ns, node->world->now_ns);
    free(results);
}

int64_t fake_device_step_ns(const struct node *node, const struct plan *plan) {
    int64_t step_ns = node->config.step_ns;
    for (int32_t i = 0; i < plan->row_count; i++) {
        const struct plan_row *row = &plan->rows[i];
        int64_t thousandths = 1000 + row->position + row->count / 2;
        step_ns += node->config.token_ns * row->count * thousandths / 1000;
    }
    return step_ns;
}

static void finish_digest(void *argument) {
    const struct job *job = argument;
    scheduler_digested(job->node->scheduler, job->id, memory_digest(job->node, &job->place));
    node_wake(job->node);
}

static void finish_copy(void *argument) {
    const struct job *job = argument;
    struct node *node = job->node;
    bool whole = !world_chance(node->world, node->world->faults.failed_copy);
    if (whole) {
        memory_copy(node, &job->place, node, &job->from);
    }
    node->counts.offloads += job->place.tier == TIER_HOST;
    node->counts.reloads += job->place.tier == TIER_DEVICE;
    scheduler_copied(node->scheduler, job->id, whole);
    node_wake(node);
}

void fake_device_act(struct node *node, const struct action *action) {
    if (action->kind == ACTION_LAUNCH) {
        if (node->config.pipelined) {
            fake_pipeline_launch(node, action->plan);
        } else {
            lockstep_submit(node->lockstep, action->plan);
        }
        return;
    }
    struct job job = {node, action->job, node_keep_place(node, action->place),
                      node_keep_place(node, action->from)};
    world_after(node->world, world_latency_ns(node->world), &node->actor,
                action->kind == ACTION_COPY ? finish_copy : finish_digest,
                world_copy(node->world, &job, 1, sizeof job));
}
