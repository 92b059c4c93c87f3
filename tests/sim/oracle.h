// A stand-in for the model. Its recurrent state is a hash of the tokens consumed, each cache line a
// hash of the state, and its logits a hash of both: so a stale page, a doubled step or an early
// free changes every later token and log-probability.
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum {
    ORACLE_VOCAB = 1000,
    ORACLE_POISON = ORACLE_VOCAB - 1, // Consuming it makes the state NaN. It is never drawn.
};

#define ORACLE_NAN UINT64_MAX

struct oracle_sampling {
    uint64_t seed;
    bool penalized;
    int32_t min_position;
    const int32_t *stop_tokens;
    int32_t stop_count;
};

uint64_t oracle_consume(uint64_t state, int32_t token);
uint32_t oracle_line(uint64_t state);
// The sum of these over all lines is the model's attention.
static inline uint64_t oracle_attend(uint32_t line, int32_t position) {
    return (uint64_t)line * (position + 1);
}
// The sum of these over all tokens is what penalties know.
uint64_t oracle_count(int32_t token, bool in_prompt);

uint64_t oracle_logits(uint64_t state, uint64_t attention);
float oracle_logprob(uint64_t logits, int32_t token);
bool oracle_stops(const struct oracle_sampling *sampling, int32_t token);
int32_t oracle_draw(uint64_t logits, const struct oracle_sampling *sampling, uint64_t counts,
                    int32_t position);

// One sequence run alone, a token at a time, with nothing cached or moved. Start it zeroed.
struct reference {
    uint64_t state;
    uint64_t attention;
    uint64_t counts;
    int32_t length;
};

void reference_append(struct reference *reference, int32_t token, bool in_prompt);
struct reference reference_of(const int32_t *prompt, int32_t count);
// Whether `logprob` is that of `token` coming next.
bool reference_scores(const struct reference *reference, int32_t token, float logprob);
// Whether `token` is the next draw, with that log-probability. Appends it.
bool reference_draws(struct reference *reference, const struct oracle_sampling *sampling,
                     int32_t token, float logprob);
