// The digest and seeded weights.
#include <math.h>

#include "tests/ops/check.h"

enum {
    MESSAGE_BYTES = 3000 * 1024 + 48,
    CUT_BYTES = 40 * 1024 + 16,
};

static uint64_t digest_of(struct rig *rig, const struct digest_piece *pieces, int32_t count) {
    struct digest_args args = {count, rig_upload(rig, pieces, count * sizeof *pieces),
                               rig_zeroed(rig, sizeof(uint64_t))};
    rig->ops->digest(rig->queue, &args);
    return *(uint64_t *)rig_read(rig, args.digest, sizeof(uint64_t));
}

static char *seeded_message(struct rig *rig) {
    return (char *)rig_random_bf16(rig, 5, 0, 1, MESSAGE_BYTES / sizeof(bf16));
}

static uint64_t whole_digest(struct rig *rig, const char *message) {
    return digest_of(rig, &(struct digest_piece){message, MESSAGE_BYTES, 0}, 1);
}

static void digest_ignores_how_a_message_is_cut(void **state) {
    struct rig *rig = rig_open(check_kind(state), rig_full_limits(1));
    const char *message = seeded_message(rig);
    const struct digest_piece pieces[] = {
        {message + CUT_BYTES, MESSAGE_BYTES - CUT_BYTES, CUT_BYTES},
        {message, 0, 0},
        {message + 16, CUT_BYTES - 16, 16},
        {message, 16, 0},
    };
    assert_int_equal(digest_of(rig, pieces, COUNT_OF(pieces)), whole_digest(rig, message));
    rig_close(rig);
}

static void digest_notices_changed_lost_and_swapped_parts(void **state) {
    struct rig *rig = rig_open(check_kind(state), rig_full_limits(1));
    char *message = seeded_message(rig);
    uint64_t intact = whole_digest(rig, message);
    const struct digest_piece swapped[] = {
        {message + 32, MESSAGE_BYTES - 32, 32}, {message, 16, 16}, {message + 16, 16, 0}};
    assert_int_not_equal(digest_of(rig, swapped, 3), intact);
    assert_int_not_equal(digest_of(rig, swapped, 1), intact);
    uint8_t last = *(uint8_t *)rig_read(rig, message + MESSAGE_BYTES - 1, 1);
    rig->device->fill(rig->queue, message + MESSAGE_BYTES - 1, last ^ 1, 1);
    assert_int_not_equal(whole_digest(rig, message), intact);
    rig_close(rig);
}

static void seeded_weights_are_uniform(void **state) {
    enum {
        COUNT = 200003
    };
    struct rig *rig = rig_open(check_kind(state), rig_full_limits(1));
    const float *values = rig_read_bf16(rig, rig_random_bf16(rig, 1, 2, 0.5F, COUNT), COUNT);
    const float *others = rig_read_bf16(rig, rig_random_bf16(rig, 2, 0, 1, COUNT), COUNT);
    double sum = 0;
    double squares = 0;
    double products = 0;
    for (size_t i = 0; i < COUNT; i++) {
        assert_true(values[i] >= 1.5F && values[i] <= 2.5F);
        sum += values[i] - 2;
        squares += (values[i] - 2) * (values[i] - 2);
        products += (values[i] - 2) * others[i];
    }
    assert_true(fabs(sum / COUNT) < 0.003);
    assert_true(fabs(squares / COUNT - 0.25 / 3) < 0.001);
    assert_true(fabs(products / COUNT) < 0.002);
    rig_close(rig);
}

static void back_ends_agree(void **state) {
    struct rig *gpu = rig_open(check_kind(state), rig_full_limits(1));
    struct rig *cpu = rig_open(DEVICE_CPU, rig_full_limits(1));
    const char *on_gpu = seeded_message(gpu);
    const char *on_cpu = seeded_message(cpu);
    assert_memory_equal(rig_read(gpu, on_gpu, MESSAGE_BYTES), on_cpu, MESSAGE_BYTES);
    assert_int_equal(whole_digest(gpu, on_gpu), whole_digest(cpu, on_cpu));
    rig_close(cpu);
    rig_close(gpu);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        ON_BOTH(digest_ignores_how_a_message_is_cut),
        ON_BOTH(digest_notices_changed_lost_and_swapped_parts),
        ON_BOTH(seeded_weights_are_uniform),
        ON_CUDA(back_ends_agree),
    };
    return CHECK_RUN(tests, argc, argv);
}
