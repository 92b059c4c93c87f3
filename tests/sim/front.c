#include <stdio.h>

#include "tests/sim/front_state.h"
#include "tests/sim/node.h"

static const int64_t REDIAL_NS = 200 * NS_PER_MS;

struct contact {
    struct front *front;
    int32_t number;
    char address[16];
    struct line *line;
};

static void dial(void *argument);

static int64_t processor_ns(const struct front *front) {
    struct timespec spent = {0};
    if (front->config.timed) {
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &spent);
    }
    return spent.tv_sec * NS_PER_S + spent.tv_nsec;
}

static void hang_up(struct contact *contact) {
    struct front *front = contact->front;
    world_trace(front->world, "lost worker %d", contact->number);
    line_hang_up(contact->line);
    contact->line = NULL;
    coordinator_leave(front->core, front->world->now_ns, contact->number);
    world_after(front->world, REDIAL_NS, &front->actor, dial, contact);
}

static void act(struct front *front, const struct action *action) {
    struct contact *contact = &front->contacts[action->worker];
    if (action->kind == ACTION_ORDER && contact->line != NULL) {
        const struct order *order = &action->order;
        world_trace(front->world, "to %d: order %d for %llu, source %d", contact->number,
                    order->kind,
                    order->sequence_count > 0 ? (unsigned long long)order->sequences[0].id : 0,
                    order->source.tokens);
        wire_order(order, line_send, contact->line);
    } else if (action->kind == ACTION_DISCONNECT && contact->line != NULL) {
        hang_up(contact);
    } else if (action->kind == ACTION_TRANSFERRED) {
        front->counts.transfers += action->transfer.status == STATUS_OK;
        front->counts.prefetches += action->transfer.prefetch;
        front->counts.digest_failures += action->transfer.status == STATUS_DATA_LOSS;
    } else if (id_map_get(&front->clients, action->job) != NULL) {
        client_hear(id_map_get(&front->clients, action->job), action);
    }
}

void front_enter(struct front *front) {
    front->entered_ns = processor_ns(front);
}

void front_leave(struct front *front) {
    struct action action;
    while (coordinator_next_action(front->core, &action)) {
        act(front, &action);
    }
    front->counts.busy_ns += processor_ns(front) - front->entered_ns;
}

static void hear(void *context, const Deltad__Worker__Events *events) {
    struct contact *contact = context;
    struct front *front = contact->front;
    for (size_t i = 0; front->world->tracing && i < events->n_events; i++) {
        const Deltad__Worker__Event *event = events->events[i];
        bool ended = event->kind_case == DELTAD__WORKER__EVENT__KIND_ENDED;
        world_trace(
            front->world, "from %d: %s %llu %s", contact->number,
            protobuf_c_message_descriptor_get_field(event->base.descriptor, event->kind_case)->name,
            (unsigned long long)event->id, ended ? event->ended->message : "");
    }
    struct error error;
    front->counts.batches++;
    front_enter(front);
    if (wire_hear(front->core, front->world->now_ns, contact->number, contact->address, events,
                  &error) != STATUS_OK) {
        world_violate(front->world, "worker %d was refused: %s", contact->number, error.message);
    }
    front_leave(front);
}

static void closed(void *context) {
    struct contact *contact = context;
    front_enter(contact->front);
    hang_up(contact);
    front_leave(contact->front);
}

static void dial(void *argument) {
    struct contact *contact = argument;
    struct front *front = contact->front;
    struct node *node = node_find(front->world, contact->number);
    if (node == NULL) {
        world_after(front->world, REDIAL_NS, &front->actor, dial, contact);
    } else {
        contact->line =
            line_open(node, &front->actor, (struct line_handlers){hear, closed}, contact);
    }
}

static void tick(void *argument) {
    struct front *front = argument;
    front_enter(front);
    coordinator_tick(front->core, front->world->now_ns);
    front_leave(front);
    world_after(front->world, COORDINATOR_TICK_NS, &front->actor, tick, front);
}

struct front *front_start(struct world *world, struct front_config config) {
    struct coordinator_options options = {
        .vocab = ORACLE_VOCAB,
        .disaggregate_above_tokens = config.disaggregate_above_tokens,
        .max_jobs = INT32_MAX,
        .max_prompt_tokens = INT32_MAX,
        .context_quota_tokens = INT32_MAX,
        .silence_ns = 2 * NS_PER_S,
        .stall_ns = 10 * NS_PER_S,
        .recovery_ns = 30 * NS_PER_S,
    };
    struct front *front = world_alloc(world, 1, sizeof *front);
    *front = (struct front){
        .world = world,
        .config = config,
        .core = coordinator_create(&options),
        .contacts = world_alloc(world, config.workers + 1, sizeof *front->contacts),
    };
    for (int32_t number = 1; number <= config.workers; number++) {
        struct contact *contact = &front->contacts[number];
        *contact = (struct contact){.front = front, .number = number};
        snprintf(contact->address, sizeof contact->address, "%d", number);
        dial(contact);
    }
    tick(front);
    return front;
}

void front_kill(struct front *front) {
    if (front->actor.dead) {
        return;
    }
    front->counts = front_counts(front);
    front->actor = (struct actor){.dead = true};
    for (int32_t number = 1; number <= front->config.workers; number++) {
        if (front->contacts[number].line != NULL) {
            line_hang_up(front->contacts[number].line);
        }
    }
    for (uint64_t job = 1; job <= front->last_job; job++) {
        struct client *client = id_map_get(&front->clients, job);
        if (client != NULL) {
            client->outcome = OUTCOME_ABANDONED;
        }
    }
    id_map_release(&front->clients);
    coordinator_destroy(front->core);
    front->core = NULL;
}

struct actor *front_actor(struct front *front) {
    return &front->actor;
}

struct front_counts front_counts(const struct front *front) {
    struct front_counts counts = front->counts;
    if (front->core != NULL) {
        struct coordinator_summary summary = coordinator_summarize(front->core);
        counts.migrations = (int64_t)summary.migrations;
        counts.recoveries = (int64_t)summary.recoveries;
    }
    return counts;
}

int32_t front_in_service(const struct front *front) {
    return coordinator_summarize(front->core).in_service;
}

void front_cut(struct front *front, int32_t worker) {
    if (front->contacts[worker].line != NULL) {
        line_cut(front->contacts[worker].line);
    }
}
