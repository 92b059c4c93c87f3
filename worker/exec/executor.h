// Runs plans on a device: plan in, tokens out. One thread owns an executor.
#pragma once

#include "kernels/device.h"
#include "worker/exec/plan.h"
#include "worker/group/exchange.h"
#include "worker/model/config.h"
#include "worker/model/layout.h"
#include "worker/model/weights.h"

enum {
    EXECUTOR_DEPTH = 2 // Steps in flight: the next is launched before this one's tokens are read.
};

struct executor_limits {
    int32_t step_tokens;
    int32_t lanes;          // Also the most rows in a step; at most MAX_BATCH_ROWS.
    int32_t context_tokens; // The longest sequence.
};

// The device memory that holds sequences' state. The caller owns it.
struct state_pools {
    char *slots;
    int32_t slot_count;
    char *pages;
    int32_t page_count;
};

struct step_output {
    const struct sample_result *results; // Valid until the next launch.
    int32_t result_count;
};

struct executor;

// Takes all the working memory that steps need, so that the pools can be sized from what is left.
// The device, config, layout and weights must outlive it.
enum status executor_open(struct device *device, const struct model_config *config,
                          const struct state_layout *layout, const struct weights *weights,
                          struct executor_limits limits, struct executor **executor,
                          struct error *error);
void executor_close(struct executor *executor);

// Where config->split has several ranks, all call this next, with equal step_tokens and lanes. They
// then start together, and launch together, each with every rank's shape in its plan. The stages of
// a pipeline call it too, and then all launch the same rows, with their tokens given.
enum status executor_join(struct executor *executor, struct group *group,
                          const struct net_config *net, struct error *error);

// Call once, before any launch. Warms the kernels up, using slot 0 and the first pages, and records
// the decode steps.
enum status executor_start(struct executor *executor, struct state_pools pools,
                           struct error *error);

// Enqueues a step; the plan may be freed on return. Steps run in order. On the CPU the work is done
// inside this call.
void executor_launch(struct executor *executor, const struct plan *plan);

// Whether that launch will wait for other ranks, and so for the steps before it. From any thread.
bool executor_launch_waits(const struct executor *executor, const struct plan *plan);

// Waits for the oldest step in flight. A failure means that the device is lost.
enum status executor_finish(struct executor *executor, struct step_output *output,
                            struct error *error);

// The tokens that each routed expert has taken so far, as [layer][expert]. Waits for the device.
enum status executor_expert_tokens(struct executor *executor, int32_t *counts, struct error *error);

struct expert_tally {
    uint64_t tokens[LIMIT_EXPERTS]; // Summed over the layers; 0 for other ranks' experts.
    uint64_t exchange_bytes;        // Sent.
    uint64_t exchange_ns;           // That steps waited.
};

// What has been added since the last call. It waits for no step, and leaves the rest of those in
// flight to the next call.
enum status executor_tally(struct executor *executor, struct expert_tally *tally,
                           struct error *error);
