#include <stdlib.h>

#include "common/alloc.h"
#include "daemon/core/state.h"

// Far apart, so that choices do not repeat those of a request with the next seed.
#define SEED_STRIDE UINT64_C(0x9e3779b97f4a7c15)

struct leg *leg_create(struct coordinator *core, struct member *member, struct choice *choice) {
    struct leg *leg = alloc_array(1, sizeof *leg);
    *leg = (struct leg){.id = ++core->last_leg_id, .member = member, .choice = choice};
    id_map_put(&core->legs, leg->id, leg);
    LIST_INSERT_HEAD(&member->legs, leg, link);
    member->leg_count++;
    member->last_turn = ++core->turn;
    return leg;
}

void leg_set_backlog(struct leg *leg, int32_t tokens) {
    tokens = tokens > 0 ? tokens : 0;
    leg->member->backlog_tokens += tokens - leg->backlog_tokens;
    leg->backlog_tokens = tokens;
}

struct order_sequence leg_describe(struct coordinator *core, const struct leg *leg,
                                   int32_t first_token) {
    const struct choice *choice = leg->choice;
    struct order_sequence sequence = {
        .id = leg->id,
        .seed = choice->job->spec.seed + SEED_STRIDE * (uint64_t)(choice - choice->job->choices),
        .output_tokens = choice->output_tokens - first_token,
    };
    if (sequence.output_tokens > 0) {
        sequence.output = actions_copy(core, choice->output + first_token, sequence.output_tokens,
                                       sizeof *choice->output);
    }
    return sequence;
}

void leg_order(struct coordinator *core, const struct leg *leg, enum order_kind kind,
               int32_t first_token, struct order_source source) {
    struct order_sequence sequence = leg_describe(core, leg, first_token);
    actions_order(core, leg->member,
                  (struct order){
                      .kind = kind,
                      .sequences = actions_copy(core, &sequence, 1, sizeof sequence),
                      .sequence_count = 1,
                      .source = source,
                  });
}

void leg_drop(struct coordinator *core, struct leg **place) {
    struct leg *leg = *place;
    if (leg == NULL) {
        return;
    }
    leg_order(core, leg, ORDER_CANCEL, leg->choice->output_tokens, (struct order_source){0});
    leg_set_backlog(leg, 0);
    leg->member->leg_count--;
    LIST_REMOVE(leg, link);
    id_map_remove(&core->legs, leg->id);
    free(leg);
    *place = NULL;
}
