// The workers that are here, and how loaded they are.
#include <stdlib.h>

#include "common/alloc.h"
#include "common/arith.h"
#include "daemon/core/state.h"

enum {
    SHOWN_DIGITS = 16,
    MOST_INTRODUCTIONS = 16, // In a larger fleet, pairs connect when they first have to.
};

const char *pool_name(enum pool pool) {
    static const char *const names[] = {"both", "prefill", "decode"};
    return names[pool];
}

static enum status check_hello(const struct coordinator *core, const struct member_hello *hello,
                               struct error *error) {
    if (hello->vocab != core->options.vocab) {
        return error_set(error, STATUS_FAILED_PRECONDITION,
                         "its model has %d tokens and ours has %d; give both the same --model",
                         hello->vocab, core->options.vocab);
    }
    // An answer that has begun must never go on under other weights.
    bool bound = core->member_count > 0 || !LIST_EMPTY(&core->jobs);
    if (bound && core->model.fingerprint[0] != '\0' &&
        strcmp(hello->fingerprint, core->model.fingerprint) != 0) {
        return error_set(error, STATUS_FAILED_PRECONDITION,
                         "its weights or state layout differ from the other workers' (fingerprint "
                         "%.*s, not %.*s); give all the same model and type flags",
                         SHOWN_DIGITS, hello->fingerprint, SHOWN_DIGITS, core->model.fingerprint);
    }
    for (size_t i = 0; i < core->member_count; i++) {
        if (core->members[i]->view.hello.instance == hello->instance) {
            return error_set(error, STATUS_ALREADY_EXISTS, "it is the same worker as %s",
                             core->members[i]->address);
        }
    }
    return STATUS_OK;
}

static void update_model(struct coordinator *core) {
    if (core->member_count == 0) {
        return;
    }
    core->model = core->members[0]->view.hello;
    for (size_t i = 1; i < core->member_count; i++) {
        core->model.context_tokens =
            MIN(core->model.context_tokens, core->members[i]->view.hello.context_tokens);
    }
}

static void introduce(struct coordinator *core, const struct member *newcomer) {
    for (size_t i = 0; core->member_count <= MOST_INTRODUCTIONS && i < core->member_count; i++) {
        const struct member *other = core->members[i];
        if (other != newcomer && !other->view.hello.follows && !newcomer->view.hello.follows) {
            actions_order(core, newcomer,
                          (struct order){.kind = ORDER_MEET, .source.address = other->address});
            actions_order(core, other,
                          (struct order){.kind = ORDER_MEET, .source.address = newcomer->address});
        }
    }
}

enum status coordinator_join(struct coordinator *core, uint64_t worker, const char *address,
                             const struct member_hello *hello, struct error *error) {
    if (check_hello(core, hello, error) != STATUS_OK) {
        return error->status;
    }
    struct member *member = alloc_array(1, sizeof *member);
    *member = (struct member){.id = worker, .address = alloc_string(address), .view.hello = *hello};
    core->members = alloc_resize(core->members, core->member_count + 1, sizeof(struct member *));
    core->members[core->member_count++] = member;
    id_map_put(&core->members_by_id, worker, member);
    update_model(core);
    introduce(core, member);
    deletions_tell(core, member);
    return STATUS_OK;
}

void coordinator_leave(struct coordinator *core, int64_t now_ns, uint64_t worker) {
    core->now_ns = now_ns;
    struct member *member = id_map_get(&core->members_by_id, worker);
    if (member == NULL) {
        return;
    }
    id_map_remove(&core->members_by_id, worker);
    size_t kept = 0;
    for (size_t i = 0; i < core->member_count; i++) {
        if (core->members[i] != member) {
            core->members[kept++] = core->members[i];
        }
    }
    core->member_count = kept;
    update_model(core);
    cache_index_forget(&core->cache, member);
    contexts_lose(core, member);
    while (!LIST_EMPTY(&member->legs)) {
        sequence_lose(core, LIST_FIRST(&member->legs));
    }
    actions_discard(core, member->address);
    free(member);
    placement_run(core);
}

const struct member_view *coordinator_member(const struct coordinator *core, uint64_t worker) {
    const struct member *member = id_map_get(&core->members_by_id, worker);
    return member != NULL ? &member->view : NULL;
}

bool fleet_in_service(const struct coordinator *core) {
    for (size_t i = 0; i < core->member_count; i++) {
        if (core->members[i]->view.in_service && !core->members[i]->view.hello.follows) {
            return true;
        }
    }
    return false;
}

void fleet_hear_load(struct coordinator *core, struct member *member,
                     const struct member_load *load) {
    if (!member->settled) {
        member->settled = true;
        contexts_retry(core);
    }
    bool stalled = load->step_age_ns > core->options.stall_ns;
    if (!stalled) {
        member->silent_ns = 0;
    }
    member->view.load = *load;
    member->view.in_service = !stalled && !load->draining;
    member->foreign_sequences = MAX(0, load->running + load->waiting - member->leg_count);
    member->foreign_backlog_tokens = MAX(0, load->backlog_tokens - member->backlog_tokens);
    placement_run(core);
}

void fleet_tick(struct coordinator *core, int64_t elapsed_ns) {
    for (size_t i = core->member_count; i-- > 0;) {
        struct member *member = core->members[i];
        member->silent_ns += elapsed_ns;
        if (member->silent_ns > core->options.silence_ns) {
            actions_push(core, (struct action){.kind = ACTION_DISCONNECT, .worker = member->id});
            coordinator_leave(core, core->now_ns, member->id);
        } else if (member->view.load.draining && !member->told_alone && !fleet_in_service(core)) {
            // We have the tokens of its contexts, and will compute them again when a worker comes.
            member->told_alone = true;
            contexts_lose(core, member);
            actions_order(core, member, (struct order){.kind = ORDER_DRAIN_ALONE});
        }
    }
}
