// One layer's whole KDA operation at the published width: convolution, gates and norm included.

#include "tests/rig/rig.h"

enum {
    HEADS = 32,
    CHANNELS = HEADS * KDA_HEAD_DIM,
    GATE_WEIGHTS = CHANNELS * KDA_HEAD_DIM,
    CHUNK_TOKENS = 8192,
    ROTATED_BYTES = 200 << 20,
    LAYER_BYTES = KDA_MATRIX_BYTES(HEADS) + KDA_HISTORY_BYTES(HEADS),
};

static const double ERROR_BOUND = 8e-3;

struct workload {
    const char *name;
    int32_t rows;
    int32_t count; // A row's tokens in one step.
    bool decodes;
    int32_t steps;
    int32_t timed_calls;
};

// Calls rotate among layers, each with its own states and gate weights, as in a model.
struct layers {
    const struct workload *work;
    int32_t count;
    struct kda_args first;
};

static void run(struct rig *rig, void *context, int32_t index) {
    const struct layers *layers = context;
    size_t layer = index % layers->count;
    struct kda_args args = layers->first;
    args.weights.decay_up += layer * GATE_WEIGHTS;
    args.weights.gate_up += layer * GATE_WEIGHTS;
    args.states += layer * LAYER_BYTES;
    for (int32_t step = 0; step < layers->work->steps; step++) {
        rig->ops->kda(rig->queue, &args);
    }
}

static struct layers prepare(struct rig *rig, const struct workload *work, int32_t count) {
    struct row rows[MAX_BATCH_ROWS];
    for (int32_t i = 0; i < work->rows; i++) {
        rows[i] = (struct row){.count = work->count, .slot_in = i, .slot_out = i};
    }
    size_t tokens = (size_t)work->rows * work->count;
    size_t slot_bytes = (size_t)count * LAYER_BYTES;
    struct kda_args args = {
        .batch = rig_batch(rig, rows, work->rows, work->decodes ? work->rows : 0,
                           &rows[0].first_page, 1),
        .heads = HEADS,
        .weights =
            {
                .conv = rig_random_bf16(rig, 1, 0, 0.8F, (size_t)3 * CHANNELS * KDA_CONV_TAPS),
                .decay_up = rig_random_bf16(rig, 2, 0, 0.3F, (size_t)count * GATE_WEIGHTS),
                .gate_up = rig_random_bf16(rig, 3, 0, 0.2F, (size_t)count * GATE_WEIGHTS),
                .a_log = rig_random_float(rig, 4, 1.3F, 4, HEADS),
                .dt_bias = rig_random_float(rig, 5, -5, 11, CHANNELS),
                .o_norm = {rig_random_bf16(rig, 6, 1, 0.5F, KDA_HEAD_DIM), 1e-5F},
            },
        .projected = rig_random_bf16(rig, 7, 0, 2, tokens * KDA_PROJECTED_WIDTH(HEADS)),
        .states = rig_zeroed(rig, work->rows * slot_bytes),
        .slot_bytes = slot_bytes,
        .out = rig_poisoned(rig, tokens * CHANNELS * sizeof(bf16)),
    };
    return (struct layers){work, count, args};
}

// Two steps, so that the second reads a state that is not zero.
static const float *outputs(struct rig *rig, const struct layers *layers) {
    const struct kda_args *args = &layers->first;
    rig->ops->kda(rig->queue, args);
    rig_wait(rig);
    rig->ops->kda(rig->queue, args);
    return rig_read_bf16(rig, args->out, (size_t)args->batch.token_count * CHANNELS);
}

static double error_against_cpu(struct rig *gpu, const struct layers *layers) {
    struct rig *cpu = rig_open(DEVICE_CPU, rig_full_limits(CHUNK_TOKENS));
    struct layers one = prepare(cpu, layers->work, 1);
    double error = relative_error(outputs(gpu, layers), outputs(cpu, &one),
                                  (size_t)one.first.batch.token_count * CHANNELS);
    rig_close(cpu);
    return error;
}

static void measure(const struct workload *work) {
    struct rig *gpu = rig_open(DEVICE_CUDA, rig_full_limits(CHUNK_TOKENS));
    struct layers layers =
        prepare(gpu, work, (int32_t)CEIL_DIV(ROTATED_BYTES, (size_t)work->rows * LAYER_BYTES));
    double error = error_against_cpu(gpu, &layers);
    rig_report(gpu, work->name, rig_time_ms(gpu, run, &layers, work->timed_calls), error,
               ERROR_BOUND);
    rig_close(gpu);
}

// An argument picks the workloads whose names contain it.
int main(int argc, char **argv) {
    static const struct workload workloads[] = {
        {"kda_decode_1", 1, 1, true, 1, 400},
        {"kda_decode_4", 4, 1, true, 1, 200},
        {"kda_decode_8", 8, 1, true, 1, 200},
        {"kda_decode_64", 64, 1, true, 1, 50},
        {"kda_decode_256", 256, 1, true, 1, 20},
        {"kda_prefill_512", 1, 512, false, 1, 100},
        {"kda_prefill_8k", 1, CHUNK_TOKENS, false, 1, 20},
        {"kda_prefill_64x128", 64, 128, false, 1, 20},
        {"kda_prefill_64k", 1, CHUNK_TOKENS, false, 8, 3},
    };
    for (size_t i = 0; i < COUNT_OF(workloads); i++) {
        if (argc < 2 || strstr(workloads[i].name, argv[1]) != NULL) {
            measure(&workloads[i]);
        }
    }
    return 0;
}
