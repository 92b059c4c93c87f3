// Linked into a worker, this zeroes a part of each sequence's state just once: after the hand-off
// has checked it, and before its first step. It shows what the accuracy tests can notice.
// FORGET names the part: matrices, history or latents.
#include <stdlib.h>

#include "worker/exec/executor.h"

// NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names.
__typeof__(executor_open) __real_executor_open, __wrap_executor_open;
__typeof__(executor_start) __real_executor_start, __wrap_executor_start;
__typeof__(executor_launch) __real_executor_launch, __wrap_executor_launch;

static struct {
    struct device *device;
    struct queue *queue;
    const struct model_config *config;
    const struct state_layout *layout;
    struct state_pools pools;
} seen;

static bool forgets(const char *part) {
    const char *chosen = getenv("FORGET");
    return chosen != NULL && strcmp(chosen, part) == 0;
}

static void forget(const struct plan_row *row) {
    int32_t heads = seen.config->kda_heads;
    for (int32_t layer = 0; layer < seen.config->layer_count; layer++) {
        if (seen.config->layers[layer].mixer != MIXER_KDA) {
            continue;
        }
        char *state = seen.pools.slots + state_layout_slot_offset(seen.layout, row->slot_in) +
                      seen.layout->layer_offsets[layer];
        if (forgets("matrices")) {
            seen.device->fill(seen.queue, state, 0, KDA_MATRIX_BYTES(heads));
        }
        if (forgets("history")) {
            seen.device->fill(seen.queue, state + KDA_MATRIX_BYTES(heads), 0,
                              KDA_HISTORY_BYTES(heads));
        }
    }
    for (int32_t i = 0; forgets("latents") && i * PAGE_TOKENS < row->position; i++) {
        char *page = seen.pools.pages + state_layout_page_offset(seen.layout, row->pages[i]);
        seen.device->fill(seen.queue, page, 0, seen.layout->page_bytes);
    }
    struct error error;
    if (seen.device->wait(seen.queue, &error) != STATUS_OK) {
        abort();
    }
}

enum status __wrap_executor_open(struct device *device, const struct model_config *config,
                                 const struct state_layout *layout, const struct weights *weights,
                                 struct executor_limits limits, struct executor **executor,
                                 struct error *error) {
    seen.device = device;
    seen.config = config;
    seen.layout = layout;
    return __real_executor_open(device, config, layout, weights, limits, executor, error);
}

enum status __wrap_executor_start(struct executor *executor, struct state_pools pools,
                                  struct error *error) {
    seen.pools = pools;
    enum status status = seen.device->queue_open(seen.device, NULL, &seen.queue, error);
    return status == STATUS_OK ? __real_executor_start(executor, pools, error) : status;
}

// A sequence is given its lane in the step in which it first draws here.
void __wrap_executor_launch(struct executor *executor, const struct plan *plan) {
    for (int32_t l = 0; l < plan->lane_count; l++) {
        for (int32_t r = 0; r < plan->row_count; r++) {
            const struct plan_row *row = &plan->rows[r];
            if (row->position > 0 && row->lane_count > 0 && row->lanes[0] == plan->lanes[l].lane) {
                forget(row);
            }
        }
    }
    __real_executor_launch(executor, plan);
}
// NOLINTEND(bugprone-reserved-identifier)
