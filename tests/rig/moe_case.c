#include "tests/rig/moe_case.h"

#include <math.h>

// A float norm may round a few inputs to the other bf16 neighbour, which moves a score this much.
static const double NEAR_TIE = 5e-5;

struct moe_weights moe_case_weights(struct rig *rig, uint64_t seed, int32_t hidden,
                                    struct moe_shape shape) {
    size_t matrix = (size_t)(shape.experts + shape.shared_experts) * shape.width * hidden;
    float spread = sqrtf(3.0F / (float)hidden);
    seed *= 8;
    return (struct moe_weights){
        .norm = {rig_random_bf16(rig, seed, 1, 0.5F, hidden), 1e-5F},
        .router = rig_random_bf16(rig, seed + 1, 0, spread, (size_t)shape.experts * hidden),
        .router_bias = rig_random_float(rig, seed + 2, 0, 0.005F, shape.experts),
        .gate_up = rig_random_bf16(rig, seed + 3, 0, spread, 2 * matrix),
        .down = rig_random_bf16(rig, seed + 4, 0, sqrtf(3.0F / (float)shape.width), matrix),
    };
}

static struct fp8_matrix quantized(struct rig *rig, const bf16 *in, size_t rows, int32_t columns) {
    struct quantize_args args = {rows, columns, in, rig_poisoned(rig, rows * columns),
                                 rig_poisoned(rig, rows * sizeof(float))};
    rig->ops->quantize(rig->queue, &args);
    rig_wait(rig);
    return (struct fp8_matrix){args.values, args.scales};
}

void moe_case_quantize(struct rig *rig, struct moe_args *args) {
    struct moe_weights *weights = &args->weights;
    size_t experts = args->shape.experts + args->shape.shared_experts;
    int32_t width = args->shape.width;
    weights->gate_up_fp8 = quantized(rig, weights->gate_up, experts * 2 * width, args->hidden);
    weights->down_fp8 = quantized(rig, weights->down, experts * args->hidden, width);
    weights->gate_up = NULL;
    weights->down = NULL;
}

struct moe_judge {
    struct rig *rig;
    struct moe_args args;
    const float *gain;
    const float *router;
    const float *bias;
    void *matrix; // One expert's gate and up, or its down, as stored.
    float *scales;
    double *normed;
    double *scores;
    int32_t *order; // The experts chosen, best first, and then the next best.
    double *gates;
    double *output;
    double *sum;
    float *want;
    float *got;
};

struct moe_judge *moe_judge_open(struct rig *rig, const struct moe_args *args) {
    size_t hidden = args->hidden;
    size_t width = args->shape.width;
    size_t experts = args->shape.experts;
    struct moe_judge *judge = rig_host(rig, sizeof *judge);
    *judge = (struct moe_judge){
        .rig = rig,
        .args = *args,
        .gain = rig_read_bf16(rig, args->weights.norm.gain, hidden),
        .router = rig_read_bf16(rig, args->weights.router, experts * hidden),
        .bias = rig_read(rig, args->weights.router_bias, experts * sizeof(float)),
        .matrix = rig_host(rig, 2 * width * hidden * sizeof(bf16)),
        .scales = rig_host(rig, MAX(2 * width, hidden) * sizeof(float)),
        .normed = rig_host(rig, hidden * sizeof(double)),
        .scores = rig_host(rig, experts * sizeof(double)),
        .order = rig_host(rig, experts * sizeof(int32_t)),
        .gates = rig_host(rig, 2 * width * sizeof(double)),
        .output = rig_host(rig, hidden * sizeof(double)),
        .sum = rig_host(rig, hidden * sizeof(double)),
        .want = rig_host(rig, hidden * sizeof(float)),
        .got = rig_host(rig, hidden * sizeof(float)),
    };
    return judge;
}

static void normalize(struct moe_judge *judge, const float *line) {
    int32_t hidden = judge->args.hidden;
    double squares = 0;
    for (int32_t i = 0; i < hidden; i++) {
        squares += (double)line[i] * line[i];
    }
    double root = sqrt(squares / hidden + judge->args.weights.norm.epsilon);
    for (int32_t i = 0; i < hidden; i++) {
        judge->normed[i] = bf16_to_float(bf16_from_float((float)(line[i] / root * judge->gain[i])));
    }
}

static double steered(const struct moe_judge *judge, int32_t expert) {
    return judge->scores[expert] + judge->bias[expert];
}

bool moe_judge_near_tie(struct moe_judge *judge, const float *before) {
    const struct moe_shape *shape = &judge->args.shape;
    size_t hidden = judge->args.hidden;
    normalize(judge, before);
    for (int32_t expert = 0; expert < shape->experts; expert++) {
        double logit = 0;
        for (size_t i = 0; i < hidden; i++) {
            logit += judge->router[expert * hidden + i] * judge->normed[i];
        }
        judge->scores[expert] = 1 / (1 + exp(-logit));
        int32_t place = MIN(expert, shape->experts_per_token + 1);
        for (; place > 0 && steered(judge, judge->order[place - 1]) < steered(judge, expert);
             place--) {
            judge->order[place] = judge->order[place - 1];
        }
        judge->order[place] = expert;
    }
    const int32_t *last = &judge->order[shape->experts_per_token - 1];
    return shape->experts_per_token < shape->experts &&
           steered(judge, last[0]) - steered(judge, last[1]) < NEAR_TIE;
}

static void apply(struct moe_judge *judge, const bf16 *wide, struct fp8_matrix fp8, size_t expert,
                  size_t rows, size_t columns, const double *in, double *out) {
    struct rig *rig = judge->rig;
    size_t count = rows * columns;
    if (wide != NULL) {
        rig->device->copy(rig->queue, judge->matrix, wide + expert * count, count * sizeof *wide);
    } else {
        rig->device->copy(rig->queue, judge->matrix, fp8.values + expert * count, count);
        rig->device->copy(rig->queue, judge->scales, fp8.scales + expert * rows,
                          rows * sizeof(float));
    }
    rig_wait(rig);
    double fp8_values[UINT8_MAX + 1];
    for (size_t i = 0; i < COUNT_OF(fp8_values); i++) {
        fp8_values[i] = fp8_to_float((uint8_t)i);
    }
    for (size_t row = 0; row < rows; row++) {
        const bf16 *halves = (const bf16 *)judge->matrix + row * columns;
        const uint8_t *bytes = (const uint8_t *)judge->matrix + row * columns;
        double sum = 0;
        for (size_t i = 0; i < columns; i++) {
            sum += in[i] * (wide != NULL ? bf16_to_float(halves[i]) : fp8_values[bytes[i]]);
        }
        out[row] = wide != NULL ? sum : sum * judge->scales[row];
    }
}

static void add_expert(struct moe_judge *judge, int32_t expert, double weight) {
    const struct moe_weights *weights = &judge->args.weights;
    size_t hidden = judge->args.hidden;
    size_t width = judge->args.shape.width;
    double *gates = judge->gates;
    apply(judge, weights->gate_up, weights->gate_up_fp8, expert, 2 * width, hidden, judge->normed,
          gates);
    for (size_t i = 0; i < width; i++) {
        gates[i] = gates[i] / (1 + exp(-gates[i])) * gates[width + i];
    }
    apply(judge, weights->down, weights->down_fp8, expert, hidden, width, gates, judge->output);
    for (size_t i = 0; i < hidden; i++) {
        judge->sum[i] += weight * judge->output[i];
    }
}

static double error_of_order(struct moe_judge *judge, const float *before, const float *after) {
    const struct moe_shape *shape = &judge->args.shape;
    size_t hidden = judge->args.hidden;
    double total = 0;
    for (int32_t i = 0; i < shape->experts_per_token; i++) {
        total += judge->scores[judge->order[i]];
    }
    double factor = shape->routed_scale / (shape->renormalize ? total + 1e-20 : 1);
    memset(judge->sum, 0, hidden * sizeof *judge->sum);
    for (int32_t i = 0; i < shape->experts_per_token; i++) {
        add_expert(judge, judge->order[i], factor * judge->scores[judge->order[i]]);
    }
    for (int32_t i = 0; i < shape->shared_experts; i++) {
        add_expert(judge, shape->experts + i, 1);
    }
    for (size_t i = 0; i < hidden; i++) {
        judge->want[i] = (float)judge->sum[i];
        judge->got[i] = after[i] - before[i];
    }
    return relative_error(judge->got, judge->want, hidden);
}

double moe_judge_error(struct moe_judge *judge, const float *before, const float *after) {
    bool near_tie = moe_judge_near_tie(judge, before);
    double error = error_of_order(judge, before, after);
    if (!near_tie) {
        return error;
    }
    int32_t *last = &judge->order[judge->args.shape.experts_per_token - 1];
    last[0] = last[1];
    return fmin(error, error_of_order(judge, before, after));
}
