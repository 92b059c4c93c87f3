// Passes tombstones between the workers, so that neither one that was away nor another coordinator
// can bring a deleted context back.
#include "common/arith.h"
#include "daemon/core/state.h"

static struct order order_of(struct coordinator *core, const struct tombstones *list) {
    return (struct order){
        .kind = ORDER_BURY,
        .tombstones = {(uint64_t *)actions_copy(core, list->keys, list->count, sizeof(uint64_t)),
                       (uint64_t *)actions_copy(core, list->stamps, list->count, sizeof(uint64_t)),
                       list->count},
    };
}

// `source` has them already, or is NULL.
static void spread(struct coordinator *core, const struct tombstones *list,
                   const struct member *source) {
    contexts_bury(core, list);
    struct order order = order_of(core, list);
    for (size_t i = 0; i < core->member_count; i++) {
        if (core->members[i] != source) {
            actions_order(core, core->members[i], order);
        }
    }
}

void deletions_tell(struct coordinator *core, const struct member *newcomer) {
    if (core->tombstones.count > 0) {
        actions_order(core, newcomer, order_of(core, &core->tombstones));
    }
}

void deletions_hear(struct coordinator *core, const struct member *member,
                    const struct tombstones *told) {
    struct tombstones gained = tombstones_merge(&core->tombstones, told);
    if (gained.count > 0) {
        spread(core, &gained, member);
    }
    tombstones_release(&gained);
}

// It takes effect even if it is too old to be remembered.
void deletions_add(struct coordinator *core, uint64_t key, uint64_t stamp) {
    struct tombstones one = {&key, &stamp, 1};
    struct tombstones gained = tombstones_merge(&core->tombstones, &one);
    tombstones_release(&gained);
    spread(core, &one, NULL);
}

uint64_t coordinator_stamp_context(const struct coordinator *core, const struct context_name *name,
                                   uint64_t unix_ns) {
    uint64_t key = tombstones_key(name->owner, name->text);
    return MAX(unix_ns, tombstones_latest(&core->tombstones, key) + 1);
}
