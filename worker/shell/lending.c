// The source's end of the Lend call.
#include <stdlib.h>

#include "common/alloc.h"
#include "common/clock.h"
#include "worker/agent/decode.h"
#include "worker/shell/shell.h"

struct lending {
    struct shell *shell;
    struct rpc_call *call;
    uint64_t job; // 0 before the pin.
};

static void discard(struct lending *lending) {
    id_map_remove(&lending->shell->loans, lending->job);
    free(lending);
}

static void finish(struct lending *lending, const struct error *error) {
    rpc_call_finish(lending->call, error);
    discard(lending);
}

static void pin(struct lending *lending, const Deltad__Worker__Pin *given) {
    struct shell *shell = lending->shell;
    struct pin_request request;
    struct error error;
    if (decode_pin(given, agent_hello(shell->agent), &request, &error) != STATUS_OK) {
        finish(lending, &error);
    } else if (request.tokens == 0) {
        holdings_offer(shell, lending->call, &(struct place){.slot = NO_SLOT});
        finish(lending, NULL);
    } else {
        lending->job = scheduler_lend(shell->scheduler, &request, clock_now_ns());
        id_map_put(&shell->loans, lending->job, lending);
    }
}

static void on_request(void *context, const ProtobufCMessage *message) {
    struct lending *lending = context;
    struct shell *shell = lending->shell;
    const Deltad__Worker__LendRequest *request = (const Deltad__Worker__LendRequest *)message;
    if (request->kind_case == DELTAD__WORKER__LEND_REQUEST__KIND_PIN && lending->job == 0) {
        pin(lending, request->pin);
    } else if (request->kind_case == DELTAD__WORKER__LEND_REQUEST__KIND_CONFIRM &&
               lending->job != 0) {
        scheduler_confirm_loan(shell->scheduler, lending->job);
    } else {
        struct error error;
        error_set(&error, STATUS_INVALID_ARGUMENT, "a loan is one Pin and then one Confirm");
        scheduler_end_loan(shell->scheduler, lending->job);
        finish(lending, &error);
    }
    shell_wake(shell);
}

static void on_close(void *context, const struct error *result) {
    (void)result;
    struct lending *lending = context;
    scheduler_end_loan(lending->shell->scheduler, lending->job);
    shell_wake(lending->shell);
    discard(lending);
}

void lending_accept(void *context, struct rpc_call *call, const ProtobufCMessage *request) {
    (void)request;
    static const struct rpc_handlers handlers = {.on_message = on_request, .on_close = on_close};
    struct lending lending = {.shell = context, .call = call};
    rpc_call_attach(call, &handlers, alloc_copy(&lending, 1, sizeof lending));
}

void lending_act(struct shell *shell, const struct action *action) {
    struct lending *lending = id_map_get(&shell->loans, action->job);
    if (action->kind == ACTION_OFFER) {
        holdings_offer(shell, lending->call, &action->place);
    } else if (action->kind == ACTION_REFUSE) {
        finish(lending, action->error);
    } else {
        Deltad__Worker__Confirmation confirmation = DELTAD__WORKER__CONFIRMATION__INIT;
        confirmation.digest = action->digest;
        Deltad__Worker__LendReply reply = DELTAD__WORKER__LEND_REPLY__INIT;
        reply.kind_case = DELTAD__WORKER__LEND_REPLY__KIND_CONFIRMATION;
        reply.confirmation = &confirmation;
        rpc_call_reply(lending->call, &reply.base);
        discard(lending);
    }
}
