#include <stdlib.h>

#include "common/alloc.h"
#include "daemon/core/state.h"

void actions_push(struct coordinator *core, struct action action) {
    core->actions = alloc_reserve(core->actions, &core->action_capacity, core->action_count + 1,
                                  sizeof *core->actions);
    core->actions[core->action_count++] = action;
}

void actions_order(struct coordinator *core, const struct member *member, struct order order) {
    if (id_map_get(&core->members_by_id, member->id) == member) {
        actions_push(core,
                     (struct action){.kind = ACTION_ORDER, .worker = member->id, .order = order});
    }
}

void actions_discard(struct coordinator *core, const void *memory) {
    core->garbage = alloc_reserve(core->garbage, &core->garbage_capacity, core->garbage_count + 1,
                                  sizeof *core->garbage);
    core->garbage[core->garbage_count++] = (void *)memory;
}

const void *actions_copy(struct coordinator *core, const void *items, size_t count,
                         size_t item_bytes) {
    void *copy = alloc_copy(items, count, item_bytes);
    actions_discard(core, copy);
    return copy;
}

bool coordinator_next_action(struct coordinator *core, struct action *action) {
    if (core->actions_taken < core->action_count) {
        *action = core->actions[core->actions_taken++];
        return true;
    }
    core->action_count = 0;
    core->actions_taken = 0;
    while (core->garbage_count > 0) {
        free(core->garbage[--core->garbage_count]);
    }
    return false;
}
