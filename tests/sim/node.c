#include <stdlib.h>

#include "tests/sim/node_state.h"

enum {
    HEARTBEAT_MS = 500
};

static const int64_t GROUP_SILENCE_NS = 2 * NS_PER_S;

struct line {
    LIST_ENTRY(line) link;
    struct node *node;
    struct actor *caller;
    struct line_handlers handlers;
    void *context;
    uint64_t session; // 0 while the worker does not have it.
    bool cut;
    bool hung_up;
    int64_t commands_ns; // When the last message in each direction arrives.
    int64_t events_ns;
};

struct letter {
    struct line *line;
    size_t bytes;
    uint8_t data[];
};

static void post(struct line *line, int64_t *last_ns, struct actor *reader,
                 void (*read)(void *argument), void *argument) {
    struct world *world = line->node->world;
    int64_t arrival_ns = world->now_ns + world_latency_ns(world);
    *last_ns = MAX(*last_ns, arrival_ns);
    world_after(world, *last_ns - world->now_ns, reader, read, argument);
}

static struct letter *letter_of(struct line *line, const ProtobufCMessage *message) {
    size_t bytes = protobuf_c_message_get_packed_size(message);
    struct letter *letter = world_alloc(line->node->world, 1, sizeof *letter + bytes);
    letter->line = line;
    letter->bytes = protobuf_c_message_pack(message, letter->data);
    return letter;
}

static void read_events(void *argument) {
    const struct letter *letter = argument;
    if (!letter->line->hung_up && !letter->line->cut) {
        Deltad__Worker__Events *events =
            deltad__worker__events__unpack(NULL, letter->bytes, letter->data);
        letter->line->handlers.hear(letter->line->context, events);
        deltad__worker__events__free_unpacked(events, NULL);
    }
}

static void send_events(void *context, uint64_t session,
                        const Deltad__Worker__PackedEvents *events) {
    struct node *node = context;
    struct line *line = NULL;
    LIST_FOREACH(line, &node->lines, link) {
        if (line->session == session) {
            post(line, &line->events_ns, line->caller, read_events, letter_of(line, &events->base));
        }
    }
}

static void read_commands(void *argument) {
    const struct letter *letter = argument;
    struct node *node = letter->line->node;
    if (!letter->line->cut && letter->line->session != 0) {
        Deltad__Worker__Commands *commands =
            deltad__worker__commands__unpack(NULL, letter->bytes, letter->data);
        agent_command(node->agent, letter->line->session, commands);
        deltad__worker__commands__free_unpacked(commands, NULL);
        node_wake(node);
    }
}

void line_send(void *context, Deltad__Worker__Command *command) {
    struct line *line = context;
    Deltad__Worker__Commands commands = DELTAD__WORKER__COMMANDS__INIT;
    commands.n_commands = 1;
    commands.commands = &command;
    post(line, &line->commands_ns, &line->node->actor, read_commands,
         letter_of(line, &commands.base));
}

static void attach(void *argument) {
    struct line *line = argument;
    line->session = agent_attach(line->node->agent, line->node->world->now_ns);
    node_wake(line->node);
}

static void detach(void *argument) {
    struct line *line = argument;
    if (line->session != 0) {
        agent_detach(line->node->agent, line->session);
        line->session = 0;
        node_wake(line->node);
    }
}

static void tell_closed(void *argument) {
    struct line *line = argument;
    if (!line->hung_up) {
        line->hung_up = true;
        line->handlers.closed(line->context);
    }
}

struct line *line_open(struct node *node, struct actor *caller, struct line_handlers handlers,
                       void *context) {
    struct line *line = world_alloc(node->world, 1, sizeof *line);
    *line = (struct line){.node = node, .caller = caller, .handlers = handlers, .context = context};
    LIST_INSERT_HEAD(&node->lines, line, link);
    post(line, &line->commands_ns, &node->actor, attach, line);
    return line;
}

void line_hang_up(struct line *line) {
    line->hung_up = true;
    post(line, &line->commands_ns, &line->node->actor, detach, line);
}

void line_cut(struct line *line) {
    struct world *world = line->node->world;
    line->cut = true;
    line->commands_ns += world_between(world, 0, 1) * world_between(world, 0, 3 * NS_PER_S);
    line->events_ns += world_between(world, 0, 1) * world_between(world, 0, 3 * NS_PER_S);
    post(line, &line->commands_ns, &line->node->actor, detach, line);
    post(line, &line->events_ns, line->caller, tell_closed, line);
}

static void advance(struct node *node);

static void on_alarm(void *argument) {
    struct node *node = argument;
    if (node->world->now_ns >= node->alarm_ns) {
        node->alarm_ns = SCHEDULER_NEVER;
        advance(node);
    }
}

static void advance(struct node *node) {
    struct world *world = node->world;
    if (lockstep_draining(node->lockstep) && !agent_draining(node->agent)) {
        agent_drain(node->agent);
    }
    int64_t next_ns = agent_advance(node->agent, world->now_ns);
    fake_group_advance(node);
    if (node->config.spoils) {
        fake_device_spoil_free_memory(node);
    }
    if (world_chance(world, 50) && !scheduler_audit(node->scheduler)) {
        world_violate(world, "worker %d's pools do not add up", node->number);
    }
    if (agent_draining(node->agent) && fake_group_drained(node)) {
        node_kill(node);
    } else if (next_ns < node->alarm_ns) {
        node->alarm_ns = next_ns;
        world_after(world, next_ns - world->now_ns, &node->actor, on_alarm, node);
    }
}

static void on_wake(void *argument) {
    struct node *node = argument;
    node->awake = false;
    advance(node);
}

// After a moment, so that events are sometimes handled in batches.
void node_wake(struct node *node) {
    if (!node->awake) {
        node->awake = true;
        world_after(node->world, world_between(node->world, 0, 100 * NS_PER_US), &node->actor,
                    on_wake, node);
    }
}

struct place node_keep_place(struct node *node, struct place place) {
    place.pages = world_copy(node->world, place.pages, CEIL_DIV(place.tokens, PAGE_TOKENS),
                             sizeof *place.pages);
    return place;
}

static void act(void *context, const struct action *action) {
    if (action->kind == ACTION_LAUNCH || action->kind == ACTION_DIGEST ||
        action->kind == ACTION_COPY) {
        fake_device_act(context, action);
    } else {
        fake_peers_act(context, action);
    }
}

static void meet(void *context, const char *address) {
    (void)context;
    (void)address;
}

struct node *node_start(struct world *world, int32_t number, const struct node_config *config) {
    return node_start_in(sim_group_create(world, 1), world, number, config);
}

struct node *node_start_in(struct sim_group *group, struct world *world, int32_t number,
                           const struct node_config *config) {
    static uint8_t fingerprint[] = {1, 2, 3, 4, 5, 6, 7, 8};
    struct node *node = world_alloc(world, 1, sizeof *node);
    *node = (struct node){
        .world = world, .number = number, .config = *config, .alarm_ns = SCHEDULER_NEVER};
    struct agent_config agent = {
        .scheduler = {.sizes = {{config->slots, config->pages},
                                {config->host_slots, config->host_pages}},
                      .lanes = config->lanes,
                      .depth = config->pipelined ? group->size + 1 : config->depth,
                      .stages = config->pipelined ? group->size : 1,
                      .context_tokens = config->context_tokens,
                      .chunk_tokens = config->chunk_tokens,
                      .reserve_tokens = config->reserve_tokens,
                      .step_ns = config->budget_ns,
                      .token_ns = (double)config->token_ns / 2, // Both guesses are off.
                      .attention_tokens = 1500,
                      .prefix_caching = config->prefix_caching,
                      .checkpoint_tokens = config->checkpoint_tokens,
                      .transfer_ns = config->transfer_ns},
        .hello = DELTAD__WORKER__HELLO__INIT,
        .handlers = {.act = act, .send = send_events, .meet = meet},
        .context = node,
    };
    agent.hello.instance = world_between(world, 1, INT64_MAX - 1);
    agent.hello.group = group->id;
    agent.hello.in_pipeline = config->pipelined;
    agent.hello.follows = config->pipelined && group->seated > 0;
    agent.hello.role = config->role;
    agent.hello.fingerprint = (ProtobufCBinaryData){sizeof fingerprint, fingerprint};
    agent.hello.vocab = ORACLE_VOCAB;
    agent.hello.heartbeat_ms = HEARTBEAT_MS;
    node->agent = agent_create(&agent);
    node->scheduler = agent_scheduler(node->agent);
    fake_device_open(node);
    fake_group_open(node, group);
    id_map_put(&world->nodes, number, node);
    return node;
}

struct node *node_find(const struct world *world, int32_t number) {
    struct node *node = id_map_get(&world->nodes, number);
    return node == NULL || node->actor.dead ? NULL : node;
}

void node_kill(struct node *node) {
    if (node->actor.dead) {
        return;
    }
    world_trace(node->world, "worker %d ends", node->number);
    node->actor = (struct actor){.dead = true};
    struct line *line = NULL;
    LIST_FOREACH(line, &node->lines, link) {
        post(line, &line->events_ns, line->caller, tell_closed, line);
    }
    fake_peers_close(node);
    fake_group_close(node);
    agent_destroy(node->agent);
    node->agent = NULL;
    node->scheduler = NULL;
}

void node_freeze(struct node *node, int64_t span_ns) {
    node->actor.thaw_ns = MAX(node->actor.thaw_ns, node->world->now_ns + span_ns);
    if (span_ns > GROUP_SILENCE_NS) {
        fake_group_fail(node, GROUP_SILENCE_NS);
    }
}

static void on_grace_over(void *node) {
    node_kill(node);
}

void node_drain(struct node *node, int64_t grace_ns) {
    agent_drain(node->agent);
    node_wake(node);
    world_after(node->world, grace_ns, &node->actor, on_grace_over, node);
}

struct actor *node_actor(struct node *node) {
    return &node->actor;
}

const struct node_counts *node_counts(const struct node *node) {
    return &node->counts;
}

int32_t node_kept(const struct node *node) {
    return scheduler_load(node->scheduler, node->world->now_ns).kept;
}

bool node_is_idle(const struct node *node) {
    struct scheduler_load load = scheduler_load(node->scheduler, node->world->now_ns);
    bool pinned = load.used.slots + load.used.pages + load.kept > 0;
    return load.running + load.waiting + load.held + load.jobs == 0 && !fake_group_has_work(node) &&
           !pinned && scheduler_audit(node->scheduler);
}
