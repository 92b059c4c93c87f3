// The Lend call and the gets between simulated workers. A get reads its source, and writes its
// target, at a moment that neither worker knows, and cannot be called back.
#include <stdlib.h>

#include "tests/sim/node_state.h"

struct call {
    LIST_ENTRY(call) link;
    struct node *receiver;
    struct node *source;
    uint64_t pull;
    uint64_t loan; // 0 while the source does not have it.
    struct pin_request pin;
    struct place from;
    struct place to;
    uint64_t digest;
    struct error error;
    bool open;   // At the receiver.
    bool ending; // The source has sent its last message.
    int64_t to_source_ns;
    int64_t to_receiver_ns;
};

static void send(struct call *call, struct node *reader, void (*read)(void *call)) {
    struct world *world = reader->world;
    int64_t *last_ns = reader == call->source ? &call->to_source_ns : &call->to_receiver_ns;
    int64_t arrival_ns = world->now_ns + world_latency_ns(world);
    *last_ns = MAX(*last_ns, arrival_ns);
    if (!world_chance(world, world->faults.lost_message)) {
        world_after(world, *last_ns - world->now_ns, &reader->actor, read, call);
    }
}

static void read_manifest(void *argument) {
    const struct call *call = argument;
    if (call->open) {
        scheduler_pinned(call->receiver->scheduler, call->pull, NULL,
                         call->receiver->world->now_ns);
        node_wake(call->receiver);
    }
}

static void read_verdict(void *argument) {
    const struct call *call = argument;
    bool ignored = call->receiver->world->faults.skip_confirmation && call->to.tokens > 0;
    if (call->open && !ignored) {
        scheduler_confirmed(call->receiver->scheduler, call->pull, call->digest,
                            call->error.status == STATUS_OK ? NULL : &call->error);
        node_wake(call->receiver);
    }
}

static void take_on_trust(void *argument) {
    const struct call *call = argument;
    scheduler_confirmed(call->receiver->scheduler, call->pull,
                        memory_digest(call->receiver, &call->to), NULL);
    node_wake(call->receiver);
}

static void read_pin(void *argument) {
    struct call *call = argument;
    struct node *source = call->source;
    call->loan = scheduler_lend(source->scheduler, &call->pin, source->world->now_ns);
    id_map_put(&source->loans, call->loan, call);
    node_wake(source);
}

static void read_confirm(void *argument) {
    const struct call *call = argument;
    scheduler_confirm_loan(call->source->scheduler, call->loan);
    node_wake(call->source);
}

static void read_close(void *argument) {
    const struct call *call = argument;
    scheduler_end_loan(call->source->scheduler, call->loan);
    node_wake(call->source);
}

static void end_call(struct call *call) {
    if (!call->ending) {
        call->ending = true;
        send(call, call->receiver, read_verdict);
    }
}

static void lose_source(struct call *call) {
    if (!call->ending) {
        error_set(&call->error, STATUS_UNAVAILABLE, "the source cannot be reached");
        end_call(call);
    }
}

static void pin(struct node *node, const struct action *action) {
    struct call *call = world_alloc(node->world, 1, sizeof *call);
    *call = (struct call){
        .receiver = node,
        .source = node_find(node->world, (int32_t)strtol(action->address, NULL, 10)),
        .pull = action->job,
        .pin = action->pin,
        .open = true,
    };
    id_map_put(&node->pulls, call->pull, call);
    if (call->source == NULL) {
        lose_source(call);
    } else {
        LIST_INSERT_HEAD(&call->source->lendings, call, link);
        send(call, call->source, read_pin);
    }
}

static void report_get(void *argument) {
    const struct call *call = argument;
    static const struct error lost = {STATUS_UNAVAILABLE, "the source has died"};
    int32_t lines = call->to.tokens - call->to.first_page * PAGE_TOKENS;
    uint64_t bytes = lines * sizeof(uint32_t) + (call->to.slot == NO_SLOT ? 0 : sizeof(uint64_t));
    scheduler_got(call->receiver->scheduler, call->pull, bytes, "fake",
                  call->source->actor.dead ? &lost : NULL, call->receiver->world->now_ns);
    node_wake(call->receiver);
}

// The network card does this, whether or not either process is frozen.
static void land_get(void *argument) {
    struct call *call = argument;
    struct node *receiver = call->receiver;
    struct world *world = receiver->world;
    const struct place *to = &call->to;
    memory_copy(receiver, to, call->source, &call->from);
    receiver->counts.pulled_pages += CEIL_DIV(to->tokens, PAGE_TOKENS) - to->first_page;
    if (world_chance(world, world->faults.altered_get)) {
        int64_t position = world_between(world, (int64_t)to->first_page * PAGE_TOKENS,
                                         to->tokens - (to->slot == NO_SLOT));
        struct memory *memory = &receiver->tiers[TIER_DEVICE];
        if (position == to->tokens) {
            memory->slots[to->slot]++;
        } else {
            memory->pages[to->pages[position / PAGE_TOKENS]][position % PAGE_TOKENS]++;
        }
    }
    world_after(world, world_latency_ns(world), &receiver->actor, report_get, call);
}

static void get(struct node *node, struct call *call, struct place place) {
    struct world *world = node->world;
    call->to = node_keep_place(node, place);
    int64_t delay_ns = world_latency_ns(world);
    if (world_chance(world, world->faults.slow_get)) {
        delay_ns = world_between(world, world->faults.slow_get_ns / 4, world->faults.slow_get_ns);
    }
    world_after(world, delay_ns, NULL, land_get, call);
}

static void lend(struct node *node, const struct action *action) {
    struct call *call = id_map_get(&node->loans, action->job);
    if (action->kind == ACTION_OFFER) {
        call->from = node_keep_place(node, action->place);
        send(call, call->receiver, read_manifest);
    } else {
        call->digest = action->digest;
        call->error = *action->error;
        end_call(call);
    }
}

void fake_peers_act(struct node *node, const struct action *action) {
    struct call *call = id_map_get(&node->pulls, action->job);
    if (action->kind == ACTION_PIN) {
        pin(node, action);
    } else if (action->kind == ACTION_GET) {
        get(node, call, action->place);
    } else if (action->kind == ACTION_CONFIRM && node->world->faults.skip_confirmation) {
        world_after(node->world, 0, &node->actor, take_on_trust, call);
    } else if (action->kind == ACTION_CONFIRM) {
        send(call, call->source, read_confirm);
    } else if (action->kind == ACTION_CLOSE) {
        call->open = false;
        if (call->source != NULL) {
            send(call, call->source, read_close);
        }
    } else {
        lend(node, action);
    }
}

// Its own pulls just fall silent, so their sources must rely on the lease.
void fake_peers_close(struct node *node) {
    struct call *call = NULL;
    LIST_FOREACH(call, &node->lendings, link) {
        lose_source(call);
    }
    id_map_release(&node->pulls);
    id_map_release(&node->loans);
}
