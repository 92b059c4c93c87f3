// The mixture of experts, spread over a group's ranks: every rank runs it for every step.
#pragma once

#include "worker/exec/traffic.h"
#include "worker/model/config.h"

// What the ranks agreed on for one step.
struct spread_step {
    int32_t tokens[LIMIT_GROUP_RANKS];
    // Only lines that hold a token travel, so the host must wait for their number at each layer.
    // Otherwise every rank gets a line for every token, and the step can be recorded.
    bool packed;
};

struct spread;

// Every rank calls it, with the same `step_tokens`. What it is given must outlive it.
enum status spread_open(struct group *group, struct device *device, struct traffic *traffic,
                        const struct model_config *config, int32_t step_tokens,
                        struct spread **spread, struct error *error);
void spread_close(struct spread *spread);

// As ops->moe, but the weights hold only this rank's experts, and expert_tokens counts what they
// take from all ranks.
void spread_moe(struct spread *spread, struct queue *queue, const struct spread_step *step,
                const struct moe_args *args);
