#include "tests/sim/trial.h"

#include <string.h>

#include "common/arith.h"

enum {
    MOST_WORKERS = 4,
    MOST_FRONTS = 2,
    MOST_CLIENTS = 16,
    MOST_FAULTS = 6,
    MOST_DELETIONS = 8,
    CONTEXT_TOKENS = 1536,
    PAGE = 256,
    STOP_TOKENS = 20,
};

static const int64_t STORM_NS = 2 * NS_PER_S;
static const int64_t PATIENCE_NS = 300 * NS_PER_S;

struct trial {
    struct world *world;
    struct trial_totals *totals;
    int32_t worker_count;
    struct node_config configs[MOST_WORKERS + 1];
    struct node *nodes[MOST_WORKERS + 1];
    bool groups;
    bool pipelines;
    int32_t group_sizes[MOST_WORKERS + 1]; // At the number of each group's first worker.
    int32_t front_count;
    struct front_config front_config;
    struct front *fronts[MOST_FRONTS];
    struct client *clients[MOST_CLIENTS];
    int32_t client_count;
    int32_t stop_tokens[STOP_TOKENS];
    int32_t fault_count;
    bool keeps;
    bool roomy; // Any worker could keep every context.
    bool hasty; // Some leases are shorter than most gets, and caches turn over quickly.
};

static int32_t between(struct trial *trial, int32_t least, int32_t most) {
    return (int32_t)world_between(trial->world, least, most);
}

static bool percent(struct trial *trial, int chance) {
    return world_chance(trial->world, 10 * chance);
}

// Pools are often as small as they may be.
static struct node_config draw_config(struct trial *trial) {
    struct node_config config = {.context_tokens = CONTEXT_TOKENS};
    config.role = between(trial, 0, 2);
    config.lanes = between(trial, 1, 6);
    config.slots = between(trial, 2, percent(trial, 50) ? 4 : 16);
    config.pages = CONTEXT_TOKENS / PAGE + between(trial, 1, percent(trial, 50) ? 2 : 24);
    config.host_slots = percent(trial, 60) ? between(trial, 1, 8) : 0;
    config.host_pages = between(trial, 1, 24);
    config.depth = percent(trial, 85) ? 2 : 1;
    config.chunk_tokens = between(trial, 30, percent(trial, 50) ? 300 : 2000);
    config.reserve_tokens = percent(trial, 70) ? 0 : between(trial, 1, 300);
    config.checkpoint_tokens = PAGE * between(trial, 1, 4);
    config.prefix_caching = percent(trial, 85);
    config.spoils = true;
    config.step_ns = between(trial, 1, 30) * NS_PER_MS;
    config.token_ns = between(trial, 10, 300) * NS_PER_US;
    config.budget_ns = between(trial, 40, 200) * NS_PER_MS;
    config.transfer_ns = between(trial, 100, percent(trial, 50) ? 200 : 1500) * NS_PER_MS;
    return config;
}

// Mostly at the edges: of nothing, of a page and of the context.
static int32_t draw_length(struct trial *trial) {
    if (percent(trial, 15)) {
        return between(trial, 1, 4);
    }
    if (percent(trial, 25)) {
        return between(trial, 1, CONTEXT_TOKENS - 1);
    }
    int32_t edge = PAGE * between(trial, 1, CONTEXT_TOKENS / PAGE);
    int32_t length = edge + between(trial, percent(trial, 50) ? -12 : -2, 2);
    return MIN(length, CONTEXT_TOKENS - 1);
}

// Often an earlier prompt again, its next turn, or one that parts from it on the way.
static void draw_prompt(struct trial *trial, struct ask *ask) {
    int32_t *prompt = world_alloc(trial->world, CONTEXT_TOKENS, sizeof *prompt);
    int32_t length = draw_length(trial);
    int32_t shared = 0;
    if (trial->client_count > 0 && percent(trial, 65)) {
        const struct client *earlier = trial->clients[between(trial, 0, trial->client_count - 1)];
        int32_t kind = between(trial, 0, 2);
        shared = kind == 0 ? earlier->ask.prompt_tokens : earlier->history_tokens;
        shared = kind == 2 ? between(trial, 1, shared) : shared;
        length = shared + (kind == 0 ? 0 : between(trial, 0, percent(trial, 50) ? 5 : 400));
        length = MIN(length, CONTEXT_TOKENS - 1);
        shared = MIN(shared, length);
        memcpy(prompt, earlier->history, shared * sizeof *prompt);
    }
    uint64_t text = between(trial, 0, INT32_MAX - 1);
    for (int32_t i = shared; i < length; i++) {
        prompt[i] = (int32_t)(world_mix(text, i) % ORACLE_POISON);
    }
    if (percent(trial, 3)) {
        prompt[between(trial, 0, length - 1)] = ORACLE_POISON;
    }
    ask->prompt = prompt;
    ask->prompt_tokens = length;
}

static void meddle(void *argument) {
    struct client *client = argument;
    if (client->ask.seed % 2 == 0) {
        client_cancel(client);
    } else {
        client_stop_choice(client, (int32_t)(client->ask.seed / 2 % client->ask.choices));
    }
}

static void arrive(void *argument) {
    struct trial *trial = argument;
    struct front *front = trial->fronts[between(trial, 0, trial->front_count - 1)];
    struct ask ask = {.choices = 1, .stop_tokens = trial->stop_tokens};
    draw_prompt(trial, &ask);
    ask.seed = between(trial, 0, INT32_MAX - 1);
    ask.salt = percent(trial, 10);
    ask.keeps = trial->keeps && percent(trial, 20);
    if (!ask.keeps) {
        int32_t max_tokens = between(trial, 1, percent(trial, 30) ? 3 : 30);
        ask.scores = percent(trial, 10);
        ask.max_tokens = MIN(max_tokens, CONTEXT_TOKENS - ask.prompt_tokens);
        ask.max_tokens = ask.scores && percent(trial, 30) ? 0 : ask.max_tokens;
        ask.choices = percent(trial, 20) ? between(trial, 2, 4) : 1;
        ask.penalized = percent(trial, 40);
        ask.stop_count = percent(trial, 50) ? STOP_TOKENS : 0;
        ask.min_tokens = percent(trial, 30) ? between(trial, 0, ask.max_tokens) : 0;
    }
    struct client *client = client_start(front, ask);
    trial->clients[trial->client_count++] = client;
    if (percent(trial, 20)) {
        int64_t most_ns = percent(trial, 50) ? 30 * NS_PER_MS : NS_PER_S;
        world_after(trial->world, world_between(trial->world, 0, most_ns), front_actor(front),
                    meddle, client);
    }
}

// Through any coordinator, which may never have heard of it.
static void delete_one(void *argument) {
    struct trial *trial = argument;
    struct client *client = trial->clients[between(trial, 0, MAX(trial->client_count - 1, 0))];
    if (client != NULL && client->ask.keeps && client->outcome == OUTCOME_WHOLE) {
        client_delete_context(client, trial->fronts[between(trial, 0, trial->front_count - 1)]);
    }
}

static void retire_node(struct trial *trial, struct node *node) {
    const struct node_counts *counts = node_counts(node);
    trial->totals->nodes.offloads += counts->offloads;
    trial->totals->nodes.reloads += counts->reloads;
    trial->totals->nodes.overlapped_rows += counts->overlapped_rows;
    trial->totals->nodes.empty_steps += counts->empty_steps;
    trial->totals->nodes.group_drains += counts->group_drains;
    trial->totals->nodes.deep_steps += counts->deep_steps;
    node_kill(node);
}

static void retire_front(struct trial *trial, struct front *front) {
    struct front_counts counts = front_counts(front);
    struct front_counts *sums = &trial->totals->fronts;
    sums->tokens += counts.tokens;
    sums->migrations += counts.migrations;
    sums->recoveries += counts.recoveries;
    sums->transfers += counts.transfers;
    sums->digest_failures += counts.digest_failures;
    front_kill(front);
}

static void start_group(struct trial *trial, int32_t first) {
    struct sim_group *group = sim_group_create(trial->world, trial->group_sizes[first]);
    for (int32_t number = first; number < first + trial->group_sizes[first]; number++) {
        trial->nodes[number] = node_start_in(group, trial->world, number, &trial->configs[number]);
    }
}

// Ranks agree on what shapes a step. Their memory and their speed differ.
static void form_groups(struct trial *trial) {
    for (int32_t first = 1; first <= trial->worker_count; first += trial->group_sizes[first]) {
        int32_t left = trial->worker_count - first + 1;
        trial->group_sizes[first] = trial->groups ? between(trial, first == 1 ? 2 : 1, left) : 1;
        struct node_config *leader = &trial->configs[first];
        leader->pipelined = trial->pipelines && first == 1;
        leader->role = leader->pipelined ? DELTAD__WORKER__ROLE__ROLE_PREFILL : leader->role;
        for (int32_t rank = 1; rank < trial->group_sizes[first]; rank++) {
            struct node_config *config = &trial->configs[first + rank];
            config->role = leader->role;
            config->pipelined = leader->pipelined;
            config->depth = leader->depth;
            config->lanes = leader->lanes;
            config->chunk_tokens = leader->chunk_tokens;
        }
        start_group(trial, first);
    }
}

// What `deltad serve` or Kubernetes does.
static void supervise(void *argument) {
    struct trial *trial = argument;
    for (int32_t first = 1; first <= trial->worker_count; first += trial->group_sizes[first]) {
        int32_t end = first + trial->group_sizes[first];
        bool all_dead = true;
        for (int32_t number = first; number < end; number++) {
            all_dead = all_dead && node_actor(trial->nodes[number])->dead;
        }
        for (int32_t number = first; all_dead && number < end; number++) {
            retire_node(trial, trial->nodes[number]);
        }
        if (all_dead) {
            start_group(trial, first);
        }
    }
    world_after(trial->world, between(trial, 100, 1500) * NS_PER_MS, NULL, supervise, trial);
}

static void strike(void *argument) {
    struct trial *trial = argument;
    struct world *world = trial->world;
    int32_t number = between(trial, 1, trial->worker_count);
    struct node *node = trial->nodes[number];
    struct front **front = &trial->fronts[between(trial, 0, trial->front_count - 1)];
    int64_t span_ns = between(trial, 10, 4000) * NS_PER_MS;
    int32_t kind = between(trial, 0, 99);
    world_trace(world, "fault %d at worker %d", kind, number);
    if (node_actor(node)->dead) {
        return;
    }
    if (kind < 20) {
        node_kill(node);
    } else if (kind < 40) {
        node_freeze(node, span_ns);
    } else if (kind < 75) {
        node_drain(node, 2 * span_ns);
    } else if (kind < 94) {
        front_cut(*front, number);
    } else {
        retire_front(trial, *front);
        *front = front_start(world, trial->front_config);
    }
}

static void build(struct trial *trial) {
    struct world *world = trial->world;
    trial->hasty = percent(trial, 15);
    trial->roomy = !trial->hasty && percent(trial, 12);
    trial->worker_count = between(trial, trial->hasty || trial->groups ? 2 : 1, MOST_WORKERS);
    for (int32_t number = 1; number <= trial->worker_count; number++) {
        trial->configs[number] = draw_config(trial);
        if (trial->roomy) {
            trial->configs[number].slots = 4 * MOST_CLIENTS;
            trial->configs[number].pages = 2 * MOST_CLIENTS * CONTEXT_TOKENS / PAGE;
        } else if (trial->hasty) {
            trial->configs[number].role = DELTAD__WORKER__ROLE__ROLE_BOTH;
            trial->configs[number].slots = between(trial, 2, 4);
            trial->configs[number].transfer_ns = (number % 2 == 1 ? 60 : 1500) * NS_PER_MS;
        }
    }
    form_groups(trial);
    trial->front_config = (struct front_config){.workers = trial->worker_count};
    trial->front_config.disaggregate_above_tokens = percent(trial, 60) ? 0 : between(trial, 1, 800);
    trial->front_count = percent(trial, 25) ? MOST_FRONTS : 1;
    for (int32_t i = 0; i < trial->front_count; i++) {
        trial->fronts[i] = front_start(world, trial->front_config);
    }
    for (int32_t i = 0; i < STOP_TOKENS; i++) {
        trial->stop_tokens[i] = between(trial, 0, ORACLE_POISON - 1);
    }
    trial->keeps = trial->roomy || percent(trial, 20);
    world_run(world, 100 * NS_PER_MS);
}

static void schedule_storm(struct trial *trial) {
    struct world *world = trial->world;
    if (percent(trial, 60)) {
        world->faults.lost_message = between(trial, 0, 60);
        world->faults.slow_get = between(trial, 0, 500);
        world->faults.slow_get_ns = between(trial, 100, 2000) * NS_PER_MS;
        world->faults.altered_get = world->faults.skip_confirmation ? 0 : between(trial, 0, 200);
        world->faults.failed_copy = between(trial, 0, 200);
    }
    if (trial->hasty) {
        world->faults.slow_get = 900;
        world->faults.slow_get_ns = NS_PER_S;
    }
    int64_t arrivals_ns = percent(trial, 30) ? 100 * NS_PER_MS : STORM_NS;
    for (int32_t i = between(trial, 1, MOST_CLIENTS); i > 0; i--) {
        world_after(world, world_between(world, 0, arrivals_ns), NULL, arrive, trial);
    }
    trial->fault_count = percent(trial, 75) ? between(trial, 1, MOST_FAULTS) : 0;
    for (int32_t i = 0; i < trial->fault_count; i++) {
        world_after(world, world_between(world, 0, STORM_NS), NULL, strike, trial);
    }
    for (int32_t i = trial->keeps ? between(trial, 0, MOST_DELETIONS) : 0; i > 0; i--) {
        world_after(world, world_between(world, 0, STORM_NS - 1), NULL, delete_one, trial);
    }
    supervise(trial);
}

static bool is_poisoned(const struct client *client) {
    return reference_of(client->ask.prompt, client->ask.prompt_tokens).state == ORACLE_NAN;
}

static bool has_begun(const struct client *client) {
    bool begun = client->scored.length > 1;
    for (int32_t i = 0; i < client->ask.choices; i++) {
        begun = begun || client->answers[i].reference.length > client->ask.prompt_tokens;
    }
    return begun;
}

// Counts the causes for which a request may fail, and returns whether it has one.
static bool excuse(const struct trial *trial, const struct client *client) {
    enum status status = client->error.status;
    bool poisoned = status == STATUS_INTERNAL && is_poisoned(client);
    bool crowded_out =
        status == STATUS_RESOURCE_EXHAUSTED && trial->keeps && !trial->roomy && !has_begun(client);
    bool given_up = strstr(client->error.message, "given up") != NULL && trial->fault_count >= 3;
    trial->totals->poisoned += poisoned;
    trial->totals->crowded_out += crowded_out;
    trial->totals->given_up += given_up;
    return poisoned || crowded_out || given_up;
}

static void judge_clients(struct trial *trial) {
    for (int32_t i = 0; i < trial->client_count; i++) {
        const struct client *client = trial->clients[i];
        trial->totals->whole += client->outcome == OUTCOME_WHOLE;
        trial->totals->abandoned += client->outcome == OUTCOME_ABANDONED;
        if (client->outcome == OUTCOME_OPEN ||
            (client->outcome == OUTCOME_FAILED && !excuse(trial, client))) {
            world_violate(
                trial->world, "job %llu %s %s", (unsigned long long)client->job,
                client->outcome == OUTCOME_OPEN ? "never ended" : "failed:", client->error.message);
        }
    }
}

static bool clients_have_ended(const struct trial *trial) {
    for (int32_t i = 0; i < trial->client_count; i++) {
        if (trial->clients[i]->outcome == OUTCOME_OPEN) {
            return false;
        }
    }
    return true;
}

// One may be left without a worker only where kept contexts have crowded them.
static bool contexts_are_held(const struct trial *trial) {
    for (int32_t i = 0; trial->roomy && i < trial->client_count; i++) {
        const struct client *client = trial->clients[i];
        if (client->ask.keeps && client->outcome == OUTCOME_WHOLE && client->deleter == NULL &&
            !front_actor(client->front)->dead && !client_context_is_held(client)) {
            return false;
        }
    }
    return true;
}

// One deletion is enough, unless its coordinator died, perhaps before anyone else had heard of it.
static void delete_the_rest(struct trial *trial) {
    for (int32_t i = 0; i < trial->client_count; i++) {
        struct client *client = trial->clients[i];
        if (client->ask.keeps && (client->deleter == NULL || front_actor(client->deleter)->dead)) {
            client_delete_context(client, trial->fronts[0]);
        }
    }
}

static bool nothing_is_left(const struct trial *trial) {
    for (int32_t i = 0; i < trial->client_count; i++) {
        for (int32_t front = 0; front < trial->front_count; front++) {
            if (client_context_is_known(trial->clients[i], trial->fronts[front])) {
                return false;
            }
        }
    }
    for (int32_t number = 1; number <= trial->worker_count; number++) {
        struct node *node = node_find(trial->world, number);
        if (node != NULL && !node_is_idle(node)) {
            return false;
        }
    }
    return true;
}

static bool await(const struct trial *trial, bool (*condition)(const struct trial *trial)) {
    struct world *world = trial->world;
    int64_t end_ns = world->now_ns + PATIENCE_NS;
    while (!condition(trial)) {
        if (world->now_ns >= end_ns || world->violation[0] != '\0') {
            return false;
        }
        world_run(world, NS_PER_S / 2);
    }
    return true;
}

bool trial_run(struct trial_options options, struct trial_totals *totals, struct error *error) {
    struct world *world = world_create(options.seed);
    struct trial trial = {
        .world = world, .totals = totals, .groups = options.groups, .pipelines = options.pipelines};
    world->tracing = options.tracing;
    world->faults.skip_confirmation = options.skip_confirmation;
    build(&trial);
    schedule_storm(&trial);
    world_run(world, STORM_NS);
    world->faults = (struct faults){.skip_confirmation = options.skip_confirmation};
    await(&trial, clients_have_ended);
    judge_clients(&trial);
    if (!await(&trial, contexts_are_held)) {
        world_violate(world, "a kept context was lost");
    }
    delete_the_rest(&trial);
    if (!await(&trial, nothing_is_left)) {
        world_violate(world, "a deleted context is still known, or a worker still holds memory");
    }
    for (int32_t i = 0; i < trial.front_count; i++) {
        retire_front(&trial, trial.fronts[i]);
    }
    for (int32_t number = 1; number <= trial.worker_count; number++) {
        retire_node(&trial, trial.nodes[number]);
    }
    bool passed = world->violation[0] == '\0';
    error_format(error, "seed %llu: %s", (unsigned long long)options.seed, world->violation);
    world_destroy(world);
    return passed;
}
