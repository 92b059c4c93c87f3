// Every rank but 0: it dials the leader until the group forms.
#include <event2/event.h>
#include <stdlib.h>
#include <string.h>

#include "common/alloc.h"
#include "worker/group/state.h"

static void forget_tie(struct group *group) {
    free(group->ties[0]);
    group->ties[0] = NULL;
    group->heard_leader = false;
    if (group->ending) {
        event_base_loopbreak(group->base);
    }
}

static void hang_up(struct group *group, struct error cause) {
    rpc_call_cancel(group->ties[0]->call);
    forget_tie(group);
    group_end(group, &cause);
}

static void on_frame(void *context, const ProtobufCMessage *message) {
    struct group *group = context;
    const group_frame *frame = (const group_frame *)message;
    group->ties[0]->silent_ns = 0;
    group->heard_leader = true;
    if (frame->kind == FRAME(FORMED) && !group->ending) {
        group_note_formed(group);
    } else if (frame->kind == FRAME(FAILURE)) {
        hang_up(group, group_read_failure(frame));
    } else if (frame->kind == FRAME(FAREWELL) && group->phase == GROUP_FORMED) {
        hang_up(group, (struct error){.status = STATUS_OK});
    } else if ((frame->kind == FRAME(MESSAGE) || frame->kind == FRAME(GATHER)) &&
               frame->from >= 0 && frame->from < group->config.size) {
        group_deliver(group, frame);
    }
}

static void on_close(void *context, const struct error *result) {
    struct group *group = context;
    forget_tie(group);
    bool told = result->status == STATUS_OK || result->status == STATUS_ABORTED ||
                result->status == STATUS_FAILED_PRECONDITION ||
                result->status == STATUS_DEADLINE_EXCEEDED;
    if (told) {
        group_end(group, result);
    } else if (group->phase == GROUP_FORMED) {
        struct error cause;
        error_set(&cause, STATUS_ABORTED, "rank 0 is gone");
        group_end(group, &cause);
    } else if (!group->ending) {
        group->cause = *result; // In case this attempt is the last.
    }
}

static void dial(struct group *group) {
    static const struct rpc_handlers handlers = {.on_message = on_frame, .on_close = on_close};
    struct rpc_call_options options = {.path = GROUP_JOIN_PATH,
                                       .reply = &deltad__group__frame__descriptor,
                                       .handlers = &handlers,
                                       .context = group};
    struct tie *tie = alloc_array(1, sizeof *tie);
    *tie = (struct tie){.group = group, .call = rpc_call_start(group->channel, &options)};
    group->ties[0] = tie;
    group_frame join = group_make_frame(group, FRAME(JOIN), DELTAD_VERSION, strlen(DELTAD_VERSION));
    join.size = group->config.size;
    rpc_call_send(tie->call, &join.base);
}

static enum status open_side(struct group *group, struct error *error) {
    if (rpc_channel_create(group->rpc, group->config.leader, &group->config.tls, &group->channel,
                           error) != STATUS_OK) {
        return error->status;
    }
    dial(group);
    return STATUS_OK;
}

// Once the leader answers, its deadline counts: it knows who is absent.
static void tick(struct group *group) {
    if (group->phase != GROUP_FORMING || group->heard_leader) {
        return;
    }
    if (group->age_ns >= group->config.form_ns) {
        struct error cause;
        error_set(&cause, STATUS_DEADLINE_EXCEEDED, "rank 0 did not answer at %s within %g s: %s",
                  group->config.leader, (double)group->config.form_ns / NS_PER_S,
                  group->cause.status != STATUS_OK ? group->cause.message : "it is silent");
        group_end(group, &cause);
    } else if (group->ties[0] == NULL) {
        dial(group);
    }
}

static void send_frame(struct group *group, const group_frame *frame) {
    rpc_call_send(group->ties[0]->call, &frame->base);
}

static void close_side(struct group *group) {
    if (group->heard_leader) {
        group_send_ending(group->ties[0], &group->cause);
        event_base_loopexit(group->base, GROUP_LAST_WORDS);
        event_base_dispatch(group->base);
    }
    rpc_channel_destroy(group->channel);
}

const struct group_side member_side = {open_side, tick, send_frame, close_side};
