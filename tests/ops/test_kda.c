// KDA on both back ends, against a recurrence in double and against closed forms. The tests named
// small_* reach every kernel and are quick enough for compute-sanitizer.
#include <math.h>

#include "kernels/seeded.h"
#include "tests/ops/kda_trial.h"

enum {
    DIM = KDA_HEAD_DIM,
    MATRIX = DIM * DIM,
    // Columns of a line, for one head.
    KEYS = DIM,
    VALUES = 2 * DIM,
    DECAY_LOW_RANK = 3 * DIM,
    BETA = 5 * DIM,
};

static const float STRONGEST_RATE = 201;
static const float SURE_LOGIT = 100;

static struct kda_trial open_trial(void **state, int32_t heads, int32_t tokens, int32_t slots) {
    return kda_trial_open(check_kind(state), (struct kda_trial_shape){heads, tokens, slots, 0});
}

static struct row row_of(int32_t count, int32_t slot_in, int32_t slot_out) {
    return (struct row){.count = count, .slot_in = slot_in, .slot_out = slot_out};
}

static void prefill(struct kda_trial *trial, struct row row) {
    kda_trial_step(trial, &row, 1, 0);
}

static void decode(struct kda_trial *trial, int32_t slot, int32_t steps) {
    struct row row = row_of(1, slot, slot);
    for (int32_t i = 0; i < steps; i++) {
        kda_trial_step(trial, &row, 1, 1);
    }
}

static void poison_line(struct kda_trial *trial, int32_t token) {
    memset(kda_trial_line(trial, token), 0xff,
           KDA_PROJECTED_WIDTH((size_t)trial->shape.heads) * sizeof(bf16));
}

static float inverse_softplus(double value) {
    return (float)log(expm1(value));
}

// For one head.
static void set_log_decay(struct kda_trial *trial, double log_decay) {
    memset(trial->decay_up, 0, MATRIX * sizeof(bf16));
    trial->a_log[0] = 0;
    for (size_t i = 0; i < DIM; i++) {
        trial->dt_bias[i] = inverse_softplus(-log_decay);
    }
}

static void set_beta_logits(struct kda_trial *trial, int32_t first_token, float logit) {
    for (int32_t token = first_token; token < trial->shape.tokens; token++) {
        kda_trial_line(trial, token)[BETA] = bf16_from_float(logit);
    }
}

static void check_scaled(const struct kda_trial *trial, const float *before, int32_t slot,
                         float factor, double bound) {
    float *wanted = rig_host(trial->rig, MATRIX * sizeof *wanted);
    for (size_t i = 0; i < MATRIX; i++) {
        wanted[i] = before[i] * factor;
    }
    check_close("decayed state", kda_trial_read_slot(trial, slot), wanted, MATRIX, bound);
}

static void small_decode(void **state) {
    struct kda_trial trial = open_trial(state, 2, 3, 2);
    decode(&trial, 1, 3);
    kda_trial_check_and_close(&trial);
}

static void check_decode_batch(void **state, int32_t count) {
    struct kda_trial trial = open_trial(state, 32, 2 * count, count + 1);
    struct row rows[MAX_BATCH_ROWS];
    for (int32_t i = 0; i < count; i++) {
        rows[i] = row_of(i == 1 ? 0 : 1, i == 9 ? NO_SLOT : i, i == 2 ? count : i);
    }
    kda_trial_step(&trial, rows, count, count);
    kda_trial_step(&trial, rows, count, count);
    kda_trial_check_and_close(&trial);
}

// Enough rows that blocks draw tickets, which the second step must find cleared.
static void small_decode_batch(void **state) {
    check_decode_batch(state, 19);
}

// Enough rows that blocks fetch only one state ahead.
static void large_decode_batch(void **state) {
    check_decode_batch(state, 161);
}

// More groups than the GPU's ring holds, and every kind of row.
static void small_mixed_batch(void **state) {
    const struct row rows[] = {
        row_of(1, 0, 0),        row_of(0, NO_SLOT, NO_SLOT), row_of(1, 1, 2),
        row_of(70, NO_SLOT, 3), row_of(600, 4, 4),           row_of(2, 5, 6),
        row_of(17, 5, 7),
    };
    struct kda_trial trial = open_trial(state, 2, 692, 9);
    kda_trial_step(&trial, rows, COUNT_OF(rows), 3);
    kda_trial_check_and_close(&trial);
}

// Half of the channels keep one decay, and the others change it from token to token.
static void mixed_log_decays(void **state) {
    static const double log_decays[] = {-0.001, -6, -2661};
    enum {
        TOKENS = 129
    };
    struct kda_trial trial = open_trial(state, 1, TOKENS + 2, 1);
    trial.a_log[0] = logf(STRONGEST_RATE);
    for (size_t i = 0; i < MATRIX; i++) {
        trial.decay_up[i] = bf16_from_float(i / DIM == i % DIM ? 1 : 0);
    }
    for (size_t i = 0; i < DIM; i++) {
        trial.dt_bias[i] = 0;
        for (int32_t token = 0; token < trial.shape.tokens; token++) {
            size_t choice = (i % 2 == 0 ? i : seeded_bits(token, i)) % COUNT_OF(log_decays);
            kda_trial_line(&trial, token)[DECAY_LOW_RANK + i] =
                bf16_from_float(inverse_softplus(-log_decays[choice] / STRONGEST_RATE));
        }
    }
    prefill(&trial, row_of(TOKENS, 0, 0));
    decode(&trial, 0, 2);
    kda_trial_check_and_close(&trial);
}

static void check_repeated_key(void **state, int32_t tokens, double log_decay, bool full_writes) {
    struct kda_trial trial = open_trial(state, 1, tokens, 1);
    set_log_decay(&trial, log_decay);
    if (full_writes) {
        set_beta_logits(&trial, 0, SURE_LOGIT);
    }
    for (int32_t token = 1; token < trial.shape.tokens; token++) {
        memcpy(kda_trial_line(&trial, token) + KEYS, trial.projected + KEYS, DIM * sizeof(bf16));
    }
    prefill(&trial, row_of(tokens, NO_SLOT, 0));
    kda_trial_check_and_close(&trial);
}

static void repeated_key(void **state) {
    check_repeated_key(state, 64, -1e-4, true);
}

// Rounding makes the copies of a key differ a little, and as no other key ever overwrites what
// goes astray, it adds up.
static void repeated_key_for_several_chunks(void **state) {
    check_repeated_key(state, 192, -1e-4, true);
}

// The bound is that of a short run: what adds up must stay below bf16's rounding of the operands.
static void repeated_key_for_a_long_run(void **state) {
    static const double log_decays[] = {-1e-4, -1e-3, -1e-2};
    for (size_t i = 0; i < COUNT_OF(log_decays); i++) {
        check_repeated_key(state, 8192, log_decays[i], true);
    }
}

// With equal betas every tile rounds alike, and much of the error cancels. Here none does.
static void repeated_key_with_varied_betas(void **state) {
    check_repeated_key(state, 8192, -1e-4, false);
}

// The GPU scales q and k by up to 2^104 before it normalises them.
static void huge_and_tiny_activations(void **state) {
    static const float scales[] = {300, 1e-3F};
    for (size_t i = 0; i < COUNT_OF(scales); i++) {
        struct kda_trial trial = open_trial(state, 2, 100, 1);
        for (size_t tap = 0; tap < (size_t)3 * 2 * DIM * KDA_CONV_TAPS; tap++) {
            trial.conv[tap] = bf16_from_float(bf16_to_float(trial.conv[tap]) * scales[i]);
        }
        prefill(&trial, row_of(98, NO_SLOT, 0));
        decode(&trial, 0, 2);
        kda_trial_check_and_close(&trial);
    }
}

static const float SAFE_SCALE = 1e4F; // Keeps the values within fp16.

// Scales the first `channels` of v's inputs, from `first_token` on.
static void check_large_values(void **state, float scale, int32_t first_token, size_t channels) {
    enum {
        TOKENS = 100,
        TILE = 16,
    };
    struct kda_trial trial = open_trial(state, 1, TOKENS, 1);
    trial.may_overflow = scale > SAFE_SCALE;
    trial.overflow_token = first_token / TILE * TILE;
    for (int32_t token = first_token; token < TOKENS; token++) {
        bf16 *values = kda_trial_line(&trial, token) + VALUES;
        for (size_t i = 0; i < channels; i++) {
            values[i] = bf16_from_float(bf16_to_float(values[i]) * scale);
        }
    }
    prefill(&trial, row_of(TOKENS, 0, 0));
    const float *matrix = kda_trial_read_slot(&trial, 0);
    bool finite = true;
    for (size_t i = 0; i < MATRIX; i++) {
        finite = finite && isfinite(matrix[i]);
    }
    // A step's state is cached if its last token's logits are finite.
    const float *last =
        rig_read_bf16(trial.rig, trial.device.out + (size_t)(TOKENS - 1) * DIM, DIM);
    assert_true(finite || isnan(last[0]));
    kda_trial_check_and_close(&trial);
}

// The GPU writes to the state in fp16. Past 65,504 a result may be lost, but must not look right.
// The largest scale overflows the output norm's squares as well.
static void values_beyond_fp16(void **state) {
    static const float scales[] = {2e4F, 1e5F, 1e8F, 1e25F};
    check_large_values(state, SAFE_SCALE, 0, DIM);
    for (size_t i = 0; i < COUNT_OF(scales); i++) {
        check_large_values(state, scales[i], 0, DIM);
        check_large_values(state, scales[i], 40, 8);
        check_large_values(state, scales[i], 99, DIM);
    }
}

// 0.0118 would mean mixed bases of the exponent.
static void decay_without_writes(void **state) {
    enum {
        STEPS = 64
    };
    struct kda_trial trial = open_trial(state, 1, 1 + 2 * STEPS, 2);
    set_log_decay(&trial, -0.1);
    set_beta_logits(&trial, 1, -SURE_LOGIT);
    prefill(&trial, row_of(1, NO_SLOT, 0));
    const float *written = kda_trial_read_slot(&trial, 0);
    prefill(&trial, row_of(STEPS, 0, 1));
    decode(&trial, 0, STEPS);
    check_scaled(&trial, written, 0, expf(-6.4F), 1e-4);
    check_scaled(&trial, written, 1, expf(-6.4F), 1e-4);
    kda_trial_check_and_close(&trial);
}

// A token's own factor, 1 - 1e-6, is rounded by 1.3% of its effect in float; a tile's is finer.
static void slow_decay_over_a_million_tokens(void **state) {
    enum {
        CHUNK = 8192,
        CHUNKS = 128
    };
    struct kda_trial trial = open_trial(state, 1, CHUNK, 2);
    set_log_decay(&trial, -1.0 / CHUNK / CHUNKS);
    set_beta_logits(&trial, 0, -SURE_LOGIT);
    prefill(&trial, row_of(CHUNK, 0, 1));
    struct kda_args args = trial.device;
    struct row row = row_of(CHUNK, 1, 1);
    args.batch = rig_batch(trial.rig, &row, 1, 0, &row.first_page, 1);
    for (int i = 1; i < CHUNKS; i++) {
        trial.rig->ops->kda(trial.rig->queue, &args);
    }
    check_scaled(&trial, kda_trial_slot(&trial, 0), 1, expf(-1), 1e-2);
    trial.rig->device->free(trial.rig->device, trial.device.states);
    rig_close(trial.rig);
}

static void long_run_with_slow_decays(void **state) {
    enum {
        CHUNK = 4096
    };
    struct kda_trial trial = open_trial(state, 1, 2 * CHUNK, 1);
    set_log_decay(&trial, -1e-5);
    prefill(&trial, row_of(CHUNK, NO_SLOT, 0));
    prefill(&trial, row_of(CHUNK, 0, 0));
    kda_trial_check_and_close(&trial);
}

static void chunks_then_decode(void **state) {
    struct kda_trial trial = open_trial(state, 3, 200, 1);
    prefill(&trial, row_of(100, 0, 0));
    prefill(&trial, row_of(1, 0, 0));
    prefill(&trial, row_of(79, 0, 0));
    decode(&trial, 0, 20);
    kda_trial_check_and_close(&trial);
}

static void every_length(void **state) {
    enum {
        LONGEST = 130
    };
    struct kda_trial trial = open_trial(state, 1, LONGEST * (LONGEST + 1) / 2, LONGEST);
    struct row rows[LONGEST];
    for (int32_t i = 0; i < LONGEST; i++) {
        rows[i] = row_of(i + 1, i, i);
    }
    kda_trial_step(&trial, rows, LONGEST, 0);
    kda_trial_check_and_close(&trial);
}

static void free_slots_hold_nan(void **state) {
    struct kda_trial trial = open_trial(state, 2, 4, 3);
    memset(trial.host.states, 0xff, trial.shape.slots * trial.host.slot_bytes);
    const struct row rows[] = {row_of(1, NO_SLOT, 0), row_of(1, NO_SLOT, 1)};
    kda_trial_step(&trial, rows, COUNT_OF(rows), 1);
    decode(&trial, 0, 1);
    decode(&trial, 1, 1);
    kda_trial_check_and_close(&trial);
}

static void three_rows_padded_to_four(void **state) {
    enum {
        STEPS = 24
    };
    const struct row rows[] = {row_of(1, 3, 3), row_of(1, 1, 1), row_of(1, 4, 4), row_of(0, 0, 0)};
    // Few heads and many take different kernels on the GPU.
    for (int32_t heads = 2; heads <= 18; heads += 16) {
        struct kda_trial trial = open_trial(state, heads, 4 * STEPS, 5);
        for (int32_t step = 0; step < STEPS; step++) {
            poison_line(&trial, 4 * step + 3);
        }
        for (int32_t step = 0; step < STEPS; step++) {
            kda_trial_step(&trial, rows, 4, 4);
        }
        kda_trial_check_and_close(&trial);
    }
}

// The NaN must reach its own row's output, where the sampler will see it, and no other.
static void check_nan_stays_in_its_row(void **state, int32_t count) {
    enum {
        ROWS = 8,
        DECODING = 4,
        BAD_DECODE = 1,
    };
    int32_t bad_prefill = DECODING + count;
    struct kda_trial trial = open_trial(state, 1, DECODING + (ROWS - DECODING) * count, ROWS);
    struct row rows[ROWS];
    for (int32_t i = 0; i < ROWS; i++) {
        rows[i] = row_of(i < DECODING ? 1 : count, i, i);
    }
    poison_line(&trial, BAD_DECODE);
    poison_line(&trial, bad_prefill);
    kda_trial_step(&trial, rows, ROWS, DECODING);
    const float *out = rig_read_bf16(trial.rig, trial.device.out, (size_t)trial.tokens_done * DIM);
    assert_true(isnan(out[(size_t)BAD_DECODE * DIM]));
    assert_true(isnan(out[(size_t)(bad_prefill + count - 1) * DIM]));
    kda_trial_check_and_close(&trial);
}

// With 14 tokens, the NaN lies in the convolution's reach of the empty tile that ends a row.
static void nan_stays_in_its_row(void **state) {
    check_nan_stays_in_its_row(state, 21);
    check_nan_stays_in_its_row(state, 14);
}

static void slots_past_4_gib(void **state) {
    struct kda_trial_shape shape = {
        .heads = 24, .tokens = 25, .slots = 3, .slot_stride_bytes = (size_t)2 << 30};
    struct kda_trial trial = kda_trial_open(check_kind(state), shape);
    prefill(&trial, row_of(10, 1, 2));
    prefill(&trial, row_of(10, 2, 1));
    decode(&trial, 2, 2);
    const struct row rows[] = {row_of(1, 2, 2), row_of(1, 1, 1), row_of(0, 0, 0)};
    kda_trial_step(&trial, rows, COUNT_OF(rows), COUNT_OF(rows));
    kda_trial_check_and_close(&trial);
}

// The prefill kernel's blocks wait for each other, and here they cannot all run at once.
static void more_heads_than_fit_the_gpu(void **state) {
    struct kda_trial trial = open_trial(state, 40, 81, 1);
    prefill(&trial, row_of(80, 0, 0));
    decode(&trial, 0, 1);
    kda_trial_check_and_close(&trial);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        ON_BOTH(small_decode),
        ON_BOTH(small_decode_batch),
        ON_BOTH(small_mixed_batch),
        ON_CUDA(large_decode_batch),
        ON_BOTH(mixed_log_decays),
        ON_BOTH(repeated_key),
        ON_BOTH(repeated_key_for_several_chunks),
        ON_CUDA(repeated_key_for_a_long_run),
        ON_CUDA(repeated_key_with_varied_betas),
        ON_BOTH(huge_and_tiny_activations),
        ON_CUDA(values_beyond_fp16),
        ON_BOTH(decay_without_writes),
        ON_CUDA(slow_decay_over_a_million_tokens),
        ON_BOTH(long_run_with_slow_decays),
        ON_BOTH(chunks_then_decode),
        ON_BOTH(every_length),
        ON_BOTH(free_slots_hold_nan),
        ON_BOTH(three_rows_padded_to_four),
        ON_BOTH(nan_stays_in_its_row),
        ON_BOTH(slots_past_4_gib),
        ON_CUDA(more_heads_than_fit_the_gpu),
    };
    return CHECK_RUN(tests, argc, argv);
}
