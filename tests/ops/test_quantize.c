// Making FP8 weights, against a search of all E4M3 values.
#include <math.h>

#include "tests/ops/check.h"

enum {
    LARGEST_CODE = 0x7e,
    BF16_448 = 0x43e0,
};

struct quantized {
    const uint8_t *values;
    const float *scales;
};

static struct quantized quantize(struct rig *rig, const bf16 *in, size_t rows, int32_t columns) {
    struct quantize_args args = {rows, columns, rig_upload(rig, in, rows * columns * sizeof *in),
                                 rig_poisoned(rig, rows * columns),
                                 rig_poisoned(rig, rows * sizeof(float))};
    rig->ops->quantize(rig->queue, &args);
    return (struct quantized){rig_read(rig, args.values, rows * columns),
                              rig_read(rig, args.scales, rows * sizeof(float))};
}

static uint8_t nearest_code(float value) {
    int best = 0;
    for (int code = 1; code <= LARGEST_CODE; code++) {
        double gain = fabs((double)fp8_to_float(best) - fabsf(value)) -
                      fabs((double)fp8_to_float(code) - fabsf(value));
        if (gain > 0 || (gain == 0 && code % 2 == 0)) {
            best = code;
        }
    }
    return (uint8_t)(best | (signbit(value) ? 0x80 : 0));
}

static void codes_have_the_values_of_e4m3(void **state) {
    (void)state;
    assert_true(fp8_to_float(0x01) == 0x1p-9F);
    assert_true(fp8_to_float(0x07) == 0.875F * 0x1p-6F);
    assert_true(fp8_to_float(0x08) == 0x1p-6F);
    assert_true(fp8_to_float(0xb8) == -1);
    assert_true(fp8_to_float(LARGEST_CODE) == 448);
}

// The first row holds every bf16 from 2^-12 to 448, with alternating signs.
static void values_round_to_the_nearest(void **state) {
    enum {
        ROWS = 11,
        COLUMNS = BF16_448 - 0x3980,
    };
    struct rig *rig = rig_open(check_kind(state), rig_full_limits(1));
    size_t count = (size_t)ROWS * COLUMNS;
    bf16 *in = rig_read(rig, rig_random_bf16(rig, 1, 0, 0.03F, count), count * sizeof *in);
    for (int i = 0; i < COLUMNS; i++) {
        in[i] = (bf16)((BF16_448 - i) | (i % 3 == 0 ? 0x8000 : 0));
    }
    struct quantized out = quantize(rig, in, ROWS, COLUMNS);
    for (size_t row = 0; row < ROWS; row++) {
        float largest = 0;
        for (size_t i = row * COLUMNS; i < (row + 1) * COLUMNS; i++) {
            largest = fmaxf(largest, fabsf(bf16_to_float(in[i])));
            assert_int_equal(out.values[i], nearest_code(bf16_to_float(in[i]) / out.scales[row]));
        }
        assert_true(out.scales[row] == largest / FP8_MAX);
    }
    rig_close(rig);
}

static void zeros_stay_zero_and_nan_is_not_hidden(void **state) {
    const bf16 in[3][16] = {{0}, {0x3f80, 0xffc0}, {0x3f80, 0x7f80}};
    struct rig *rig = rig_open(check_kind(state), rig_full_limits(1));
    struct quantized out = quantize(rig, in[0], COUNT_OF(in), COUNT_OF(in[0]));
    assert_true(isfinite(out.scales[0]) && isnan(out.scales[1]) && isinf(out.scales[2]));
    for (size_t i = 0; i < sizeof in / sizeof(bf16); i++) {
        assert_int_equal(out.values[i], 0);
    }
    rig_close(rig);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        ON_CPU(codes_have_the_values_of_e4m3),
        ON_BOTH(values_round_to_the_nearest),
        ON_BOTH(zeros_stay_zero_and_nan_is_not_hidden),
    };
    return CHECK_RUN(tests, argc, argv);
}
