#include "tests/sim/script.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "common/limits.h"
#include "common/log.h"

enum {
    STOP_TOKENS = ORACLE_VOCAB / 4,
    PATIENCE_MS = 100000,
};

struct node_config script_config(void) {
    return (struct node_config){
        .lanes = 8,
        .slots = 32,
        .pages = 64,
        .depth = 2,
        .context_tokens = 4096,
        .chunk_tokens = 4096,
        .checkpoint_tokens = 1 << 20,
        .prefix_caching = true,
        .spoils = true,
        .step_ns = 2 * NS_PER_MS,
        .token_ns = 10 * NS_PER_US,
        .budget_ns = NS_PER_S,
        .transfer_ns = NS_PER_S,
    };
}

int script_open(void **state) {
    log_configure("sim", LOG_ERROR, LOG_TEXT);
    struct world *world = world_create(1);
    struct script *script = world_alloc(world, 1, sizeof *script);
    script->world = world;
    *state = script;
    return 0;
}

int script_close(void **state) {
    struct script *script = *state;
    struct world *world = script->world;
    world_run(world, 5 * NS_PER_S);
    for (int32_t number = 1; number < SCRIPT_WORKERS + LIMIT_GROUP_RANKS; number++) {
        struct node *node = node_find(world, number);
        if (node != NULL && !node_is_idle(node)) {
            world_violate(world, "worker %d still holds memory", number);
        }
        if (node != NULL) {
            node_kill(node);
        }
    }
    bool violated = world->violation[0] != '\0';
    if (violated) {
        puts(world->violation);
    }
    id_map_release(&script->parts);
    world_destroy(world);
    return violated;
}

static void append(struct part *part, const char *word) {
    size_t length = strlen(part->trace);
    snprintf(part->trace + length, sizeof part->trace - length, "%s%s", length > 0 ? " " : "",
             word);
}

const char *script_trace(struct part *part) {
    if (part->untraced > 0) {
        char word[32];
        snprintf(word, sizeof word, "tokens(%d)", part->untraced);
        append(part, word);
        part->untraced = 0;
    }
    return part->trace;
}

__attribute__((format(printf, 2, 3))) static void note(struct part *part, const char *format, ...) {
    char word[64];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(word, sizeof word, format, arguments);
    va_end(arguments);
    script_trace(part);
    append(part, word);
}

static const char *status_name(uint32_t status) {
    static const char *const names[] = {
        [STATUS_OK] = "ok",
        [STATUS_CANCELLED] = "cancelled",
        [STATUS_INVALID_ARGUMENT] = "invalid",
        [STATUS_DEADLINE_EXCEEDED] = "late",
        [STATUS_NOT_FOUND] = "absent",
        [STATUS_RESOURCE_EXHAUSTED] = "exhausted",
        [STATUS_ABORTED] = "aborted",
        [STATUS_INTERNAL] = "internal",
        [STATUS_UNAVAILABLE] = "unavailable",
        [STATUS_DATA_LOSS] = "damaged",
    };
    return names[status];
}

static void hear_token(struct part *part, const Deltad__Worker__Token *token) {
    struct world *world = part->script->world;
    if (!reference_draws(&part->reference, &part->sampling, token->token, token->logprob)) {
        world_violate(world, "a wrong token at position %d", part->token_count);
    }
    part->first_token_ns = part->drawn == 0 ? world->now_ns : part->first_token_ns;
    part->tokens[part->token_count++] = token->token;
    part->drawn++;
    part->untraced++;
}

static void hear_scores(struct part *part, const Deltad__Worker__Scores *scores) {
    for (size_t i = 0; i < scores->n_tokens; i++) {
        int32_t token = part->tokens[part->scored.length];
        if (scores->position + (int32_t)i != part->scored.length ||
            !reference_scores(&part->scored, token, scores->tokens[i]->logprob)) {
            world_violate(part->script->world, "a wrong score at %d", part->scored.length);
            return;
        }
        reference_append(&part->scored, token, true);
    }
}

static void hear_event(struct part *part, const Deltad__Worker__Event *event) {
    if (part->ended) {
        world_violate(part->script->world, "news of a sequence that has ended");
    }
    if (event->kind_case == DELTAD__WORKER__EVENT__KIND_TOKEN) {
        hear_token(part, event->token);
    } else if (event->kind_case == DELTAD__WORKER__EVENT__KIND_SCORES) {
        hear_scores(part, event->scores);
    } else if (event->kind_case == DELTAD__WORKER__EVENT__KIND_BOOKED) {
        note(part, "booked");
    } else if (event->kind_case == DELTAD__WORKER__EVENT__KIND_STARTED) {
        note(part, "started(%d)", event->started->reused_tokens);
    } else if (event->kind_case == DELTAD__WORKER__EVENT__KIND_PROGRESS) {
        part->progress_tokens = event->progress->consumed_tokens;
    } else if (event->kind_case == DELTAD__WORKER__EVENT__KIND_HELD) {
        part->held_tokens = event->held->tokens;
        note(part, "held(%d)", part->held_tokens);
    } else if (event->kind_case == DELTAD__WORKER__EVENT__KIND_TRANSFERRED) {
        note(part, "%s(%s)", event->transferred->prefetch ? "prefetch" : "pull",
             status_name(event->transferred->status));
    } else if (event->kind_case == DELTAD__WORKER__EVENT__KIND_ENDED) {
        const char *const ends[] = {status_name(event->ended->status), "stop", "length"};
        note(part, "%s", ends[event->ended->finish]);
        snprintf(part->message, sizeof part->message, "%s", event->ended->message);
        part->ended = true;
    }
}

static void hear(void *context, const Deltad__Worker__Events *events) {
    struct script *script = context;
    for (size_t i = 0; i < events->n_events; i++) {
        const Deltad__Worker__Event *event = events->events[i];
        if (event->kind_case == DELTAD__WORKER__EVENT__KIND_LOAD) {
            script->load = *event->load;
        } else if (event->id != 0) {
            hear_event(id_map_get(&script->parts, event->id), event);
        }
    }
}

static void closed(void *context) {
    (void)context;
}

void script_add_pipeline(struct script *script, int32_t number, int32_t stages,
                         struct node_config config) {
    struct sim_group *group = sim_group_create(script->world, stages);
    config.pipelined = stages > 1;
    script->nodes[number] = node_start_in(group, script->world, number, &config);
    for (int32_t rank = 1; rank < stages; rank++) {
        node_start_in(group, script->world, SCRIPT_WORKERS + rank, &config);
    }
    script->lines[number] = line_open(script->nodes[number], &script->actor,
                                      (struct line_handlers){hear, closed}, script);
}

void script_add_worker(struct script *script, int32_t number, struct node_config config) {
    script_add_pipeline(script, number, 1, config);
}

static void write_prompt(struct part *part) {
    const struct cue *cue = &part->cue;
    for (int32_t i = 0; i < cue->tokens; i++) {
        bool parted = cue->parts_at > 0 && i >= cue->parts_at;
        uint64_t text = parted ? world_mix(part->id, 0) : (uint64_t)cue->text;
        part->tokens[i] = (int32_t)(world_mix(text, i) % ORACLE_POISON);
    }
    if (cue->after != NULL) {
        memcpy(part->tokens, cue->after->tokens, cue->after->token_count * sizeof *part->tokens);
    }
    if (cue->poison_at > 0) {
        part->tokens[cue->poison_at] = ORACLE_POISON;
    }
    part->token_count = cue->tokens;
    part->reference = reference_of(part->tokens, cue->tokens);
    part->scored = reference_of(part->tokens, 1);
}

static void take_over(struct part *part, const struct part *other) {
    memcpy(part->tokens, other->tokens, other->token_count * sizeof *part->tokens);
    part->token_count = other->token_count;
    part->reference = other->reference;
}

static void cast(struct script *script, struct part *part, struct cue cue, int32_t sibling) {
    int32_t *stop_tokens = world_alloc(script->world, STOP_TOKENS, sizeof *stop_tokens);
    for (int32_t i = 0; i < STOP_TOKENS; i++) {
        stop_tokens[i] = i;
    }
    *part = (struct part){
        .script = script,
        .id = ++script->last_id,
        .cue = cue,
        .tokens = world_alloc(script->world, cue.tokens + cue.max_tokens, sizeof *part->tokens),
        .sampling = {sibling, true, cue.tokens + cue.min_tokens, stop_tokens,
                     cue.stops ? STOP_TOKENS : 0},
        .held_tokens = -1,
    };
    write_prompt(part);
    if (cue.resumes != NULL) {
        take_over(part, cue.resumes);
    }
    part->sent_tokens = part->token_count;
    id_map_put(&script->parts, part->id, part);
}

static Deltad__Worker__Source source_of(int32_t worker, int32_t tokens) {
    static char *const addresses[SCRIPT_WORKERS + 1] = {"0", "1", "2", "3"};
    Deltad__Worker__Source source = DELTAD__WORKER__SOURCE__INIT;
    source.address = addresses[worker];
    source.tokens = tokens;
    return source;
}

#define SEND(part, KIND, field, value)                                                             \
    line_send((part)->script->lines[(part)->cue.worker],                                           \
              &(Deltad__Worker__Command){                                                          \
                  .base = PROTOBUF_C_MESSAGE_INIT(&deltad__worker__command__descriptor),           \
                  .kind_case = DELTAD__WORKER__COMMAND__KIND_##KIND,                               \
                  .field = (value)})

static Deltad__Worker__Sampling sampling_of(const struct part *part) {
    Deltad__Worker__Sampling sampling = DELTAD__WORKER__SAMPLING__INIT;
    sampling.top_p = 1;
    sampling.repetition_penalty = 2;
    sampling.max_tokens = part->cue.max_tokens;
    sampling.min_tokens = part->cue.min_tokens;
    sampling.stop_tokens = (int32_t *)part->sampling.stop_tokens;
    sampling.n_stop_tokens = part->sampling.stop_count;
    return sampling;
}

struct part *script_run(struct script *script, struct cue cue) {
    struct world *world = script->world;
    Deltad__Worker__Run run = DELTAD__WORKER__RUN__INIT;
    run.n_sequences = 1 + cue.siblings;
    run.sequences = world_alloc(world, run.n_sequences, sizeof(Deltad__Worker__Sequence *));
    struct part *parts = world_alloc(world, run.n_sequences, sizeof *parts);
    for (int32_t i = 0; i <= cue.siblings; i++) {
        cast(script, &parts[i], cue, i);
        Deltad__Worker__Sequence sequence = DELTAD__WORKER__SEQUENCE__INIT;
        sequence.id = parts[i].id;
        sequence.seed = parts[i].sampling.seed;
        sequence.output = parts[i].tokens + cue.tokens;
        sequence.n_output = parts[i].token_count - cue.tokens;
        run.sequences[i] = world_copy(world, &sequence, 1, sizeof sequence);
    }
    uint8_t salt[32] = {cue.salt};
    Deltad__Worker__Sampling sampling = sampling_of(parts);
    Deltad__Worker__Source source = source_of(cue.source_worker, cue.source_tokens);
    Deltad__Worker__ContextName keep = DELTAD__WORKER__CONTEXT_NAME__INIT;
    keep.name = (char *)cue.keep;
    run.prompt = parts->tokens;
    run.n_prompt = cue.tokens;
    run.sampling = &sampling;
    run.salt = (ProtobufCBinaryData){sizeof salt, salt};
    run.source = &source;
    run.await_resume = cue.await_resume;
    run.hold = cue.hold;
    run.score_prompt = cue.scores;
    run.keep = cue.keep == NULL ? NULL : &keep;
    run.keep_ms = cue.keep_ms;
    SEND(parts, RUN, run, &run);
    return parts;
}

void script_resume(struct part *part, const struct part *source) {
    take_over(part, source);
    Deltad__Worker__Source from = source_of(source->cue.worker, source->held_tokens);
    Deltad__Worker__Resume resume = DELTAD__WORKER__RESUME__INIT;
    resume.id = part->id;
    resume.output = part->tokens + part->sent_tokens;
    resume.n_output = part->token_count - part->sent_tokens;
    resume.source = &from;
    SEND(part, RESUME, resume, &resume);
}

void script_prefetch(const struct part *part, int32_t worker, int32_t tokens) {
    Deltad__Worker__Source from = source_of(worker, tokens);
    Deltad__Worker__Prefetch prefetch = DELTAD__WORKER__PREFETCH__INIT;
    prefetch.id = part->id;
    prefetch.source = &from;
    SEND(part, PREFETCH, prefetch, &prefetch);
}

void script_cancel(const struct part *part) {
    SEND(part, CANCEL, cancel, part->id);
}

void script_suspend(const struct part *part) {
    SEND(part, SUSPEND, suspend, part->id);
}

void script_wait(struct script *script, int64_t milliseconds) {
    world_run(script->world, milliseconds * NS_PER_MS);
}

void script_await(struct part *part, const char *text) {
    for (int i = 0; i < PATIENCE_MS && !part->ended && strstr(part->trace, text) == NULL; i++) {
        script_wait(part->script, 1);
    }
}

const char *script_end(struct part *part) {
    script_await(part, "\n");
    return script_trace(part);
}
