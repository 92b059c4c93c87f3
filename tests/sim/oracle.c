#include "tests/sim/oracle.h"

#include "tests/sim/world.h"

uint64_t oracle_consume(uint64_t state, int32_t token) {
    return state == ORACLE_NAN || token == ORACLE_POISON ? ORACLE_NAN : world_mix(state, token);
}

uint32_t oracle_line(uint64_t state) {
    return (uint32_t)world_mix(state, 0);
}

uint64_t oracle_count(int32_t token, bool in_prompt) {
    return world_mix(token, in_prompt);
}

uint64_t oracle_logits(uint64_t state, uint64_t attention) {
    return state == ORACLE_NAN ? ORACLE_NAN : world_mix(state, attention);
}

float oracle_logprob(uint64_t logits, int32_t token) {
    return -(float)(world_mix(logits, token) >> 40) / (1 << 20);
}

bool oracle_stops(const struct oracle_sampling *sampling, int32_t token) {
    for (int32_t i = 0; i < sampling->stop_count; i++) {
        if (sampling->stop_tokens[i] == token) {
            return true;
        }
    }
    return false;
}

int32_t oracle_draw(uint64_t logits, const struct oracle_sampling *sampling, uint64_t counts,
                    int32_t position) {
    uint64_t bits = world_mix(world_mix(logits, sampling->seed),
                              world_mix(position, sampling->penalized ? counts : 0));
    int32_t token = (int32_t)(bits % ORACLE_POISON);
    while (position < sampling->min_position && oracle_stops(sampling, token)) {
        token = (token + 1) % ORACLE_POISON;
    }
    return token;
}

void reference_append(struct reference *reference, int32_t token, bool in_prompt) {
    reference->state = oracle_consume(reference->state, token);
    reference->attention += oracle_attend(oracle_line(reference->state), reference->length++);
    reference->counts += oracle_count(token, in_prompt);
}

struct reference reference_of(const int32_t *prompt, int32_t count) {
    struct reference reference = {0};
    for (int32_t i = 0; i < count; i++) {
        reference_append(&reference, prompt[i], true);
    }
    return reference;
}

bool reference_scores(const struct reference *reference, int32_t token, float logprob) {
    uint64_t logits = oracle_logits(reference->state, reference->attention);
    return logits != ORACLE_NAN && logprob == oracle_logprob(logits, token);
}

bool reference_draws(struct reference *reference, const struct oracle_sampling *sampling,
                     int32_t token, float logprob) {
    uint64_t logits = oracle_logits(reference->state, reference->attention);
    bool right = token == oracle_draw(logits, sampling, reference->counts, reference->length) &&
                 reference_scores(reference, token, logprob);
    reference_append(reference, token, false);
    return right;
}
