// A request as its client sees it. Each token and score must be the one that the sequence would
// give alone, so a gap, a repeat or damaged state is a violation at once.
#include <stdio.h>

#include "common/arith.h"
#include "tests/sim/front_state.h"

// How the coordinator derives each choice's seed.
#define SEED_STRIDE UINT64_C(0x9e3779b97f4a7c15)

static struct context_name context_of(const struct client *client) {
    struct context_name name = {0};
    snprintf(name.text, sizeof name.text, "%llu", (unsigned long long)client->ask.seed);
    return name;
}

static struct job_spec spec_of(const struct client *client) {
    const struct ask *ask = &client->ask;
    return (struct job_spec){
        .prompt = ask->prompt,
        .prompt_tokens = ask->prompt_tokens,
        .salt = {.bytes = {ask->salt}},
        .choice_count = ask->choices,
        .seed = ask->seed,
        .sampling = {.temperature = 1,
                     .top_p = 1,
                     .repetition_penalty = ask->penalized ? 2 : 1,
                     .stop_ids = ask->stop_tokens,
                     .stop_count = ask->stop_count,
                     .max_tokens = ask->max_tokens,
                     .min_tokens = ask->min_tokens},
        .score_prompt = ask->scores,
        .keep = ask->keeps ? context_of(client) : (struct context_name){.text = ""},
        .keep_stamp = client->front->world->now_ns,
    };
}

struct client *client_start(struct front *front, struct ask ask) {
    struct world *world = front->world;
    struct client *client = world_alloc(world, 1, sizeof *client);
    *client = (struct client){
        .front = front,
        .job = ++front->last_job,
        .ask = ask,
        .answers = world_alloc(world, ask.choices, sizeof *client->answers),
        .scored = reference_of(ask.prompt, 1),
        .history = world_alloc(world, ask.prompt_tokens + ask.max_tokens, sizeof(int32_t)),
        .history_tokens = ask.prompt_tokens,
    };
    memcpy(client->history, ask.prompt, ask.prompt_tokens * sizeof *ask.prompt);
    struct reference prompt = reference_of(ask.prompt, ask.prompt_tokens);
    for (int32_t i = 0; i < ask.choices; i++) {
        client->answers[i] = (struct answer){
            .reference = prompt,
            .sampling = {ask.seed + SEED_STRIDE * i, ask.penalized,
                         ask.prompt_tokens + ask.min_tokens, ask.stop_tokens, ask.stop_count},
        };
    }
    world_trace(world, "job %llu: %d tokens, then %d times %d, scores %d, keeps %d",
                (unsigned long long)client->job, ask.prompt_tokens, ask.choices, ask.max_tokens,
                ask.scores, ask.keeps);
    struct job_spec spec = spec_of(client);
    front_enter(front);
    if (coordinator_submit(front->core, world->now_ns, client->job, &spec, &client->error)) {
        client->outcome = OUTCOME_ABANDONED;
    } else {
        id_map_put(&front->clients, client->job, client);
    }
    front_leave(front);
    return client;
}

static void end(struct client *client, enum outcome outcome) {
    struct front *front = client->front;
    client->outcome = outcome;
    id_map_remove(&front->clients, client->job);
    coordinator_release(front->core, front->world->now_ns, client->job);
}

static void complain(const struct client *client, const char *what, int32_t position) {
    world_violate(client->front->world, "job %llu: %s at position %d",
                  (unsigned long long)client->job, what, position);
}

static void finish_choice(struct client *client, int32_t choice) {
    client->answers[choice].finished = true;
    for (int32_t i = 0; i < client->ask.choices; i++) {
        if (!client->answers[i].finished) {
            return;
        }
    }
    end(client, OUTCOME_WHOLE);
}

static void hear_output(struct client *client, const struct action *action) {
    const struct ask *ask = &client->ask;
    struct answer *answer = &client->answers[action->output.choice];
    const struct scored_token *token = &action->output.token;
    int32_t position = answer->reference.length;
    if (answer->finished) {
        complain(client, "output after the end", position);
        return;
    }
    bool stops = false;
    if (action->output.has_token) {
        client->front->counts.tokens++;
        if (!reference_draws(&answer->reference, &answer->sampling, token->id, token->logprob)) {
            complain(client, "a wrong token", position);
        }
        stops = oracle_stops(&answer->sampling, token->id);
        if (action->output.choice == 0) {
            client->history[client->history_tokens++] = token->id;
        }
    }
    bool full = answer->reference.length == ask->prompt_tokens + ask->max_tokens;
    if (action->output.finish != (stops ? JOB_STOPPED : full ? JOB_AT_LENGTH : JOB_GOES_ON)) {
        complain(client, "a wrong finish", position);
    }
    if (action->output.finish != JOB_GOES_ON) {
        finish_choice(client, action->output.choice);
        if (client->outcome == OUTCOME_WHOLE && ask->scores &&
            client->scored.length != ask->prompt_tokens) {
            complain(client, "missing scores", client->scored.length);
        }
    }
}

static void hear_scores(struct client *client, const struct action *action) {
    for (int32_t i = 0; i < action->scores.count; i++) {
        const struct scored_token *token = &action->scores.items[i];
        int32_t position = action->scores.position + i;
        if (position != client->scored.length || token->id != client->ask.prompt[position] ||
            !reference_scores(&client->scored, token->id, token->logprob)) {
            complain(client, "a wrong score", position);
            return;
        }
        reference_append(&client->scored, token->id, true);
    }
}

void client_hear(struct client *client, const struct action *action) {
    if (action->kind == ACTION_OUTPUT) {
        hear_output(client, action);
    } else if (action->kind == ACTION_SCORES) {
        hear_scores(client, action);
    } else if (action->kind == ACTION_FAILED) {
        client->error = *action->cause;
        end(client, OUTCOME_FAILED);
    }
}

void client_cancel(struct client *client) {
    if (client->outcome == OUTCOME_OPEN) {
        front_enter(client->front);
        end(client, OUTCOME_ABANDONED);
        front_leave(client->front);
    }
}

// As a stop string does, so only once there is some text.
void client_stop_choice(struct client *client, int32_t choice) {
    struct front *front = client->front;
    const struct answer *answer = &client->answers[choice];
    if (client->outcome == OUTCOME_OPEN && !answer->finished &&
        answer->reference.length > client->ask.prompt_tokens) {
        front_enter(front);
        coordinator_stop_choice(front->core, front->world->now_ns, client->job, choice);
        finish_choice(client, choice);
        front_leave(front);
    }
}

bool client_context_is_held(const struct client *client) {
    struct context_name name = context_of(client);
    const struct context_view *view = coordinator_find_context(client->front->core, &name);
    return view != NULL && view->worker != 0;
}

bool client_context_is_known(const struct client *client, const struct front *front) {
    struct context_name name = context_of(client);
    return coordinator_find_context(front->core, &name) != NULL;
}

void client_delete_context(struct client *client, struct front *front) {
    struct context_name name = context_of(client);
    world_trace(front->world, "the context of job %llu is deleted",
                (unsigned long long)client->job);
    client->deleter = front;
    front_enter(front);
    coordinator_delete_context(front->core, &name, front->world->now_ns);
    front_leave(front);
}
