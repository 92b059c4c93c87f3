// The mixture of experts, spread over a group's ranks: every rank runs it for every step.
#pragma once

#include "worker/group/exchange.h"
#include "worker/model/config.h"

// What the ranks agreed on for one step.
struct spread_step {
    int32_t tokens[LIMIT_GROUP_RANKS];
    // Only lines that hold a token travel, so the host must wait for their number at each layer.
    // Otherwise every rank gets a line for every token, and the step can be recorded.
    bool packed;
};

struct spread;

// Every rank calls it, with the same `step_tokens`. The group and the config must outlive it.
enum status spread_open(struct group *group, const struct net_config *net,
                        const struct model_config *config, int32_t step_tokens,
                        struct spread **spread, struct error *error);
void spread_close(struct spread *spread);

// As ops->moe, but the weights hold only this rank's experts, and expert_tokens counts what they
// take from all ranks.
void spread_moe(struct spread *spread, struct queue *queue, const struct spread_step *step,
                const struct moe_args *args);

// The bytes that this rank has enqueued to send since the last call.
uint64_t spread_take_sent_bytes(struct spread *spread);

// In device memory: the wait for exchanges, beyond the work that overlaps them. Zero it first.
struct stopwatch *spread_stopwatch(const struct spread *spread);
