// Rank 0: it seats the other ranks, and passes their frames on.
#include <event2/event.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/alloc.h"
#include "common/arith.h"
#include "worker/group/state.h"

enum {
    SHOWN_VERSION_BYTES = 32
};

// Whether any rank that has not frozen still has its call open.
static bool any_listens(const struct group *group) {
    for (int32_t rank = 0; rank < group->config.size; rank++) {
        const struct tie *tie = group->ties[rank];
        if (tie != NULL && tie->silent_ns <= group->config.silence_ns) {
            return true;
        }
    }
    return false;
}

static void release(struct tie *tie) {
    struct group *group = tie->group;
    if (tie->rank >= 0) {
        group->ties[tie->rank] = NULL;
    }
    free(tie);
    if (group->ending && !any_listens(group)) {
        event_base_loopbreak(group->base);
    }
}

static void dismiss(struct tie *tie, const struct error *cause) {
    rpc_call_finish(tie->call, cause->status == STATUS_OK ? NULL : cause);
    release(tie);
}

static void pass_on(struct group *group, const group_frame *frame) {
    if (frame->kind == FRAME(FAREWELL)) {
        if (++group->farewells == group->config.size) {
            group_end(group, &(struct error){.status = STATUS_OK});
        }
        return;
    }
    for (int32_t rank = 0; rank < group->config.size; rank++) {
        if (rank == frame->from || (frame->to != GROUP_OTHERS && frame->to != rank)) {
            continue;
        }
        if (rank == 0) {
            group_deliver(group, frame);
        } else if (group->ties[rank] != NULL) {
            rpc_call_send(group->ties[rank]->call, &frame->base);
        }
    }
}

static int32_t list_absent(const struct group *group, char list[ERROR_MESSAGE_BYTES]) {
    int32_t count = 0;
    int used = 0;
    for (int32_t rank = 1; rank < group->config.size; rank++) {
        if (group->ties[rank] == NULL) {
            used += snprintf(list + used, ERROR_MESSAGE_BYTES - used, "%srank %d",
                             count++ > 0 ? ", " : "", rank);
        }
    }
    return count;
}

static enum status check_join(const struct group *group, const group_frame *join,
                              struct error *error) {
    const struct group_config *config = &group->config;
    size_t version_bytes = strlen(DELTAD_VERSION);
    if (join->body.len != version_bytes ||
        memcmp(join->body.data, DELTAD_VERSION, version_bytes) != 0) {
        return error_set(error, STATUS_FAILED_PRECONDITION,
                         "ranks differ in version: rank %d has %.*s, and rank 0 has %s", join->from,
                         (int)MIN(join->body.len, SHOWN_VERSION_BYTES),
                         join->body.len > 0 ? (const char *)join->body.data : "", DELTAD_VERSION);
    }
    if (join->size != config->size || join->from <= 0 || join->from >= config->size) {
        return error_set(error, STATUS_FAILED_PRECONDITION,
                         "ranks differ in the group's size: rank %d has %d, and rank 0 has %d",
                         join->from, join->size, config->size);
    }
    if (group->ties[join->from] != NULL) {
        return error_set(error, STATUS_FAILED_PRECONDITION, "two workers claim to be rank %d",
                         join->from);
    }
    return STATUS_OK;
}

static void seat(struct tie *tie, const group_frame *join) {
    struct group *group = tie->group;
    struct error error;
    // A restarted rank may be here before its predecessor is missed. It waits for the next group.
    if (group->phase != GROUP_FORMING || group->ending) {
        error_set(&error, STATUS_UNAVAILABLE, "its group is complete");
        dismiss(tie, &error);
        return;
    }
    if (check_join(group, join, &error) != STATUS_OK) {
        tie->rank = 0;
        group->ties[0] = tie;
        group_end(group, &error);
        return;
    }
    tie->rank = join->from;
    group->ties[tie->rank] = tie;
    char absent[ERROR_MESSAGE_BYTES];
    if (list_absent(group, absent) == 0) {
        group_frame formed = group_make_frame(group, FRAME(FORMED), NULL, 0);
        pass_on(group, &formed);
        group_note_formed(group);
    }
}

static void on_frame(void *context, const ProtobufCMessage *message) {
    struct tie *tie = context;
    struct group *group = tie->group;
    group_frame frame = *(const group_frame *)message;
    tie->silent_ns = 0;
    if (tie->rank < 0) {
        seat(tie, &frame);
    } else if (frame.kind == FRAME(FAILURE)) {
        struct error cause = group_read_failure(&frame);
        dismiss(tie, &cause);
        group_end(group, &cause);
    } else if (!group->ending && (frame.kind == FRAME(MESSAGE) || frame.kind == FRAME(GATHER) ||
                                  frame.kind == FRAME(FAREWELL))) {
        frame.from = tie->rank;
        pass_on(group, &frame);
    }
}

static void on_close(void *context, const struct error *result) {
    (void)result;
    struct tie *tie = context;
    if (tie->rank > 0 && tie->group->phase == GROUP_FORMED) {
        struct error cause;
        error_set(&cause, STATUS_ABORTED, "rank %d is gone", tie->rank);
        group_end(tie->group, &cause);
    }
    release(tie);
}

static void on_join(void *context, struct rpc_call *call, const ProtobufCMessage *request) {
    (void)request;
    static const struct rpc_handlers handlers = {.on_message = on_frame, .on_close = on_close};
    struct tie *tie = alloc_array(1, sizeof *tie);
    *tie = (struct tie){.group = context, .call = call, .rank = -1};
    rpc_call_attach(call, &handlers, tie);
}

static enum status open_side(struct group *group, struct error *error) {
    static const struct rpc_method join = {GROUP_JOIN_PATH, &deltad__group__frame__descriptor,
                                           on_join, true};
    struct rpc_server_options options = {.address = group->config.leader, .tls = group->config.tls};
    struct rpc_server *server = NULL;
    if (rpc_server_create(group->rpc, &options, &server, error) != STATUS_OK) {
        return error->status;
    }
    rpc_server_add(server, &join, 1, group);
    return STATUS_OK;
}

static void tick(struct group *group) {
    if (group->phase == GROUP_FORMING && group->age_ns >= group->config.form_ns) {
        char absent[ERROR_MESSAGE_BYTES] = "";
        list_absent(group, absent);
        struct error cause;
        error_set(&cause, STATUS_DEADLINE_EXCEEDED, "%s did not arrive at %s within %g s", absent,
                  group->config.leader, (double)group->config.form_ns / NS_PER_S);
        group_end(group, &cause);
    }
}

// The others hang up first. A rank that wrote to a closed connection would lose what it had not
// read yet, and so take a farewell for a failure, or never learn a failure's cause.
static void close_side(struct group *group) {
    for (int32_t rank = 0; rank < group->config.size; rank++) {
        if (group->ties[rank] != NULL) {
            group_send_ending(group->ties[rank], &group->cause);
        }
    }
    if (any_listens(group)) {
        event_base_loopexit(group->base, GROUP_LAST_WORDS);
        event_base_dispatch(group->base);
    }
    for (int32_t rank = 0; rank < group->config.size; rank++) {
        if (group->ties[rank] != NULL) {
            dismiss(group->ties[rank], &group->cause);
        }
    }
}

const struct group_side leader_side = {open_side, tick, pass_on, close_side};
