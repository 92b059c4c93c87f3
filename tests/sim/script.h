// Plays the coordinator by hand, for scenarios. What a worker says of each sequence becomes a line
// of text, and every token and score is checked against the sequence run alone.
#pragma once

#include "tests/sim/node.h"
#include "tests/sim/oracle.h"

enum {
    SCRIPT_WORKERS = 3,
    SCRIPT_TRACE_BYTES = 256,
};

struct script {
    struct world *world;
    struct actor actor;
    struct node *nodes[SCRIPT_WORKERS + 1];
    struct line *lines[SCRIPT_WORKERS + 1];
    struct id_map parts;
    uint64_t last_id;
    Deltad__Worker__Load load; // The last that any worker sent.
};

// Prompts with the same `text` are prefixes of one another, up to `parts_at` if that is set.
struct cue {
    int32_t worker;
    int32_t text;
    int32_t tokens;
    int32_t parts_at;
    int32_t poison_at;
    const struct part *after;   // Starts the prompt with all of that one's tokens.
    const struct part *resumes; // Takes over that one's prompt and output.
    int32_t max_tokens;
    int32_t min_tokens;
    int32_t siblings;
    bool stops; // On one token in four.
    uint8_t salt;
    int32_t source_worker;
    int32_t source_tokens;
    bool await_resume;
    bool hold;
    bool scores;
    const char *keep;
    uint64_t keep_ms;
};

// One sequence. Siblings follow the first in memory.
struct part {
    struct script *script;
    uint64_t id;
    struct cue cue;
    int32_t *tokens;
    int32_t token_count;
    int32_t sent_tokens;
    struct reference reference;
    struct reference scored;
    struct oracle_sampling sampling;
    int32_t held_tokens; // -1 until it is held.
    int32_t progress_tokens;
    int32_t drawn;
    int32_t untraced;
    bool ended;
    int64_t first_token_ns;
    char trace[SCRIPT_TRACE_BYTES];
    char message[ERROR_MESSAGE_BYTES];
};

// Roomy pools and quick steps, to be changed where a scenario needs it.
struct node_config script_config(void);

// For cmocka. The second fails if there was a violation, or if a worker still holds memory.
int script_open(void **state);
int script_close(void **state);

void script_add_worker(struct script *script, int32_t number, struct node_config config);
// Rank 0 has that number. A scenario may have one pipeline, and cannot name its other stages.
void script_add_pipeline(struct script *script, int32_t number, int32_t stages,
                         struct node_config config);
struct part *script_run(struct script *script, struct cue cue);
// Hands the source's new tokens and its state to `part`.
void script_resume(struct part *part, const struct part *source);
void script_prefetch(const struct part *part, int32_t worker, int32_t tokens);
void script_cancel(const struct part *part);
void script_suspend(const struct part *part);
void script_wait(struct script *script, int64_t milliseconds);
// Waits until the trace has that text, or the sequence has ended.
void script_await(struct part *part, const char *text);

// Such as "started(300) tokens(5) length".
const char *script_trace(struct part *part);
// The same, once it has ended.
const char *script_end(struct part *part);
