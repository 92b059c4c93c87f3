// One rank's share of a mixture-of-experts block at the published sizes, in a group whose ranks all
// have as many tokens. No exchange is timed: copies within the GPU bring the other ranks' lines.
// The arguments are group sizes, in place of the usual ones.
#include <stdio.h>
#include <stdlib.h>

#include "tests/rig/moe_case.h"
#include "tests/rig/split_case.h"

enum {
    TOKENS = 8192,
    MOST_RANKS = 8,
    CALLS = 4,
};

// So large that calls, which add to it, leave the routing as it was.
static const float RESIDUAL_SPREAD = 256;

struct share {
    struct dispatch_args args;
    int32_t own_lines;
};

static void dispatch(struct rig *rig, void *context, int32_t index) {
    (void)index;
    const struct dispatch_args *args = &((const struct share *)context)->args;
    rig->device->fill(rig->queue, args->counts, 0, args->split.ranks * sizeof(int32_t));
    rig->ops->dispatch(rig->queue, args);
}

static void arrive(struct rig *rig, void *context, int32_t index) {
    (void)index;
    const struct share *share = context;
    struct expert_lines own = split_case_routed(&share->args, 0, 0).lines;
    size_t values = (size_t)share->own_lines * share->args.moe.hidden;
    size_t picks = (size_t)share->own_lines * PICKS_PER_LINE(share->args.moe.shape);
    for (int32_t rank = 1; rank < share->args.split.ranks; rank++) {
        rig->device->copy(rig->queue, own.values + rank * values, own.values,
                          values * sizeof(bf16));
        rig->device->copy(rig->queue, own.picks + rank * picks, own.picks,
                          picks * sizeof *own.picks);
    }
}

static void combine(struct rig *rig, void *context, int32_t index) {
    (void)index;
    rig->ops->combine(rig->queue, &((const struct share *)context)->args);
}

static void whole(struct rig *rig, void *context, int32_t index) {
    const struct share *share = context;
    struct experts_args shared = split_case_shared(&share->args);
    struct experts_args routed =
        split_case_routed(&share->args, 0, share->own_lines * share->args.split.ranks);
    dispatch(rig, context, index);
    arrive(rig, context, index);
    rig->ops->experts(rig->queue, &shared);
    rig->ops->experts(rig->queue, &routed);
    combine(rig, context, index);
}

static void measure(struct rig *rig, struct moe_args moe, int32_t ranks) {
    struct row row = {.count = TOKENS};
    int32_t no_page = 0;
    moe.batch = rig_batch(rig, &row, 1, 0, &no_page, 1);
    moe.residual = rig_random_float(rig, 0, 0, RESIDUAL_SPREAD, (size_t)TOKENS * moe.hidden);
    struct share share = {.args =
                              split_case_open(rig, &moe, (struct expert_split){ranks, 0}, true)};
    const float *before = rig_read(rig, moe.residual, moe.hidden * sizeof(float));
    share.own_lines = split_case_run(rig, &share.args)[0];
    const float *after = rig_read(rig, moe.residual, moe.hidden * sizeof(float));
    double error = moe_judge_error(moe_judge_open(rig, &moe), before, after);

    static const struct {
        const char *name;
        void (*call)(struct rig *rig, void *context, int32_t index);
    } parts[] = {
        {"route_and_pack", dispatch}, {"copies", arrive}, {"all", whole}, {"combine", combine}};
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        char name[64];
        snprintf(name, sizeof name, "experts_%d_of_%d_ranks_%s", TOKENS, ranks, parts[i].name);
        rig_report(rig, name, rig_time_ms(rig, parts[i].call, &share, CALLS), error,
                   MOE_ERROR_BOUND);
    }
}

int main(int argc, char **argv) {
    static const int32_t usual[] = {2, 4, MOST_RANKS};
    struct op_limits limits = rig_full_limits(TOKENS);
    limits.expert_ranks = MOST_RANKS;
    struct rig *rig = rig_open(DEVICE_CUDA, limits);
    struct moe_args moe = {.hidden = limits.hidden,
                           .shape = limits.moe,
                           .weights = moe_case_weights(rig, 1, limits.hidden, limits.moe)};
    size_t count = argc > 1 ? (size_t)argc - 1 : COUNT_OF(usual);
    for (size_t i = 0; i < count; i++) {
        long given = argc > 1 ? strtol(argv[i + 1], NULL, 10) : usual[i];
        int32_t ranks = (int32_t)MIN(MAX(given, 2), MOST_RANKS);
        measure(rig, moe, ranks);
    }
    rig_close(rig);
    return 0;
}
