#include "daemon/plan/forecast.h"

#include <math.h>

#include "common/arith.h"
#include "worker/model/sizing.h"
#include "worker/model/stages.h"
#include "worker/model/weights.h"

static const double WORKING_BYTES = 2.9e9; // Measured, with the published model.
static const double TRUSTED_GAIN = 1.15;
// What --max-step-ms allows by default, beside decoding and alone.
static const double SHARED_STEP_S = 0.2;
static const double LONE_STEP_S = 0.7;

enum {
    LOCAL_PROMPT_TOKENS = 512, // The default of --disaggregate-above.
    BISECTIONS = 30,
};

static double weight_bytes(const struct model_config *config, bool fp8_experts) {
    struct weights_options options = {.synthetic = true, .fp8_experts = fp8_experts};
    uint64_t bytes = 0;
    struct error unused; // No file is read.
    weights_measure(config, options, &bytes, &unused);
    return (double)bytes;
}

// For the worker that holds `part` of the model.
static struct fit fit_part(const struct scenario *scenario, const struct model_config *part) {
    const struct replica *replica = &scenario->replica;
    int32_t ranks = part->split.ranks;
    struct state_layout layout;
    state_layout_init(&layout, part, 0);
    // A group has room for a step's tokens to and from every rank.
    double parcels = ranks > 1 ? 2.0 * ranks : 0;
    double parcel_bytes = (double)(SIZING_GPU_CHUNK_TOKENS + SIZING_GPU_LANES) *
                          replica->config->hidden * sizeof(bf16);
    struct fit fit = {.weight_bytes = weight_bytes(part, replica->fp8_experts)};
    fit.cache_bytes = fmax(replica->gpu.memory_bytes * scenario->memory_share - fit.weight_bytes -
                               WORKING_BYTES - SIZING_UNCOUNTED_BYTES - parcels * parcel_bytes,
                           0);
    struct capacity capacity = {.lanes = SIZING_GPU_LANES,
                                .context_tokens = replica->config->context_tokens};
    struct error too_small;
    if (sizing_device(&layout, (uint64_t)fit.cache_bytes, false, &capacity, &too_small) ==
        STATUS_OK) {
        int32_t tokens = scenario->prompt_tokens + scenario->output_tokens;
        int32_t sequences = capacity.size.pages / CEIL_DIV(tokens, PAGE_TOKENS);
        fit.context_tokens = capacity.context_tokens;
        fit.sequences = tokens <= fit.context_tokens ? MIN(sequences, capacity.lanes) : 0;
    }
    return fit;
}

// The last rank holds the most experts.
struct fit forecast_fit(const struct scenario *scenario, int32_t ranks) {
    struct model_config part = *scenario->replica.config;
    part.split = (struct expert_split){.ranks = ranks, .rank = ranks - 1};
    return fit_part(scenario, &part);
}

// A kind of replica, and what it takes for the workload's prompts.
struct kind {
    struct replica replica;
    int32_t sequences;
    double lone_prompt_s;
    double busy_prompt_s; // A replica's time for each prompt, while others wait.
};

static double prompts_in_step(const struct scenario *scenario, double waiting) {
    return fmax(fmin(waiting, (double)SIZING_GPU_CHUNK_TOKENS / scenario->prompt_tokens), 1);
}

// A replica's time for each prompt, when every busy rank has `waiting` to choose from.
static double prompt_s(const struct scenario *scenario, const struct replica *replica,
                       double busy_ranks, double waiting, double budget_s) {
    double rows = prompts_in_step(scenario, waiting);
    struct step_work work = {busy_ranks, rows, scenario->prompt_tokens, 0};
    return cost_prefill(replica, work, budget_s).busy_s / (busy_ranks * rows);
}

static void time_prompts(const struct scenario *scenario, struct kind *kind) {
    if (kind->sequences == 0) {
        return;
    }
    const struct replica *replica = &kind->replica;
    double waiting = fmin((double)scenario->concurrency / scenario->gpus, kind->sequences);
    struct step_work one = {1, 1, scenario->prompt_tokens, 0};
    kind->lone_prompt_s = cost_prefill(replica, one, LONE_STEP_S).latency_s;
    kind->busy_prompt_s = prompt_s(scenario, replica, MIN(replica->ranks, scenario->concurrency),
                                   waiting, LONE_STEP_S);
}

static struct kind describe_group(const struct scenario *scenario, int32_t ranks) {
    struct kind kind = {.replica = scenario->replica,
                        .sequences = forecast_fit(scenario, ranks).sequences};
    kind.replica.ranks = ranks;
    time_prompts(scenario, &kind);
    return kind;
}

static struct kind describe_pipeline(const struct scenario *scenario, int32_t stages) {
    struct kind kind = {.replica = scenario->replica};
    struct model_config part = *scenario->replica.config;
    struct error too_many;
    if (stages_balance(&part, stages, part.context_tokens, kind.replica.stage_layers, &too_many) !=
        STATUS_OK) {
        return kind;
    }
    kind.replica.stages = stages;
    kind.sequences = INT32_MAX;
    for (int32_t i = 0; i < stages; i++) {
        part.stage = kind.replica.stage_layers[i];
        struct fit fit = fit_part(scenario, &part);
        kind.sequences = MIN(kind.sequences, fit.sequences);
    }
    time_prompts(scenario, &kind);
    return kind;
}

static int32_t workers_of(const struct kind *kind) {
    return MAX(kind->replica.ranks, kind->replica.stages);
}

// For a replica that runs `sequences` over all its ranks, halfway through their answers.
static double decode_s(const struct scenario *scenario, const struct kind *kind, double sequences) {
    double busy_ranks = fmax(fmin(sequences, kind->replica.ranks), 1);
    struct step_work work = {busy_ranks, fmax(sequences / busy_ranks, 1), 1,
                             scenario->prompt_tokens + scenario->output_tokens / 2.0};
    return cost_step_s(&kind->replica, work);
}

// The whole group waits for a rank that reads a prompt. This is how many do so in the same step.
static double ranks_reading(const struct scenario *scenario, double busy_ranks, double rows) {
    double chunks = rows * scenario->prompt_tokens / SIZING_GPU_CHUNK_TOKENS;
    double chance = chunks / (chunks + scenario->output_tokens - 1);
    return busy_ranks * chance / (1 - pow(1 - chance, busy_ranks));
}

// Each replica reads its sequences' prompts, and then writes their answers.
static struct forecast one_pool(const struct scenario *scenario, const struct kind *kind) {
    int32_t ranks = kind->replica.ranks;
    int32_t replicas = scenario->gpus / ranks;
    double busy_replicas = MIN(replicas, scenario->concurrency);
    double sequences = fmin(scenario->concurrency / busy_replicas, kind->sequences * ranks);
    double busy_ranks = fmin(sequences, ranks);
    double rows = sequences / busy_ranks;
    struct forecast forecast = {.prefill = {0, ranks, 0},
                                .decode = {replicas, ranks, 0},
                                .first_token_s = kind->lone_prompt_s,
                                .step_s = decode_s(scenario, kind, sequences)};
    forecast.pause_s = forecast.step_s;
    double each_prompt_s = kind->lone_prompt_s;
    if (sequences > 1) {
        double budget_s = rows > 1 ? SHARED_STEP_S : LONE_STEP_S;
        double reading = ranks_reading(scenario, busy_ranks, rows);
        each_prompt_s = prompt_s(scenario, &kind->replica, reading, rows, budget_s);
        double batch_s = each_prompt_s * reading * prompts_in_step(scenario, rows);
        forecast.pause_s = fmax(forecast.step_s, fmin(batch_s, budget_s));
    }
    double round_s = sequences * each_prompt_s + (scenario->output_tokens - 1) * forecast.step_s;
    forecast.tokens_per_s = busy_replicas * sequences * scenario->output_tokens / round_s;
    return forecast;
}

static double transfer_s(const struct replica *replica, int32_t tokens) {
    return (double)(replica->layout->slot_bytes + tokens * replica->layout->token_bytes) /
           replica->link_bytes_per_s;
}

// The decode pool fills until the clients, the prefill pool or the links can feed it no faster.
static struct forecast two_pools(const struct scenario *scenario, const struct kind *reader,
                                 int32_t readers, const struct kind *writer, int32_t writers) {
    struct forecast forecast = {.prefill = {readers, reader->replica.ranks, reader->replica.stages},
                                .decode = {writers, writer->replica.ranks, 0},
                                .first_token_s = reader->lone_prompt_s};
    // All but the last chunk's pages move during the prefill, if the link keeps up.
    double whole_s = transfer_s(&scenario->replica, scenario->prompt_tokens);
    double hand_off_s =
        fmax(transfer_s(&scenario->replica, MIN(scenario->prompt_tokens, SIZING_GPU_CHUNK_TOKENS)),
             whole_s - reader->lone_prompt_s);
    double links = MIN(readers * workers_of(reader), writers * writer->replica.ranks);
    double most_per_s = fmin(readers / reader->busy_prompt_s, links / whole_s);
    // A request holds its place in the decode pool from before its prefill.
    double most_requests =
        MIN(scenario->concurrency, writers * writer->replica.ranks * writer->sequences);
    double low = 0;
    double high = most_requests;
    for (int32_t i = 0; i < BISECTIONS; i++) {
        double decoding = (low + high) / 2;
        forecast.step_s = decode_s(scenario, writer, decoding / writers);
        double per_s = decoding / ((scenario->output_tokens - 1) * forecast.step_s);
        double requests = decoding + per_s * (reader->lone_prompt_s + hand_off_s);
        if (per_s <= most_per_s && requests <= most_requests) {
            low = decoding;
            forecast.tokens_per_s = per_s * scenario->output_tokens;
        } else {
            high = decoding;
        }
    }
    forecast.pause_s = forecast.step_s + hand_off_s;
    return forecast;
}

// Of layouts that differ by no more than rounding, the first stays.
static void keep_better(struct forecast *best, struct forecast other) {
    if (other.tokens_per_s > best->tokens_per_s * 1.001) {
        *best = other;
    }
}

static void try_splits(const struct scenario *scenario, const struct kind *reader,
                       const struct kind *writer, struct forecast *best) {
    if (reader->sequences == 0 || writer->sequences == 0 ||
        scenario->prompt_tokens <= LOCAL_PROMPT_TOKENS || scenario->output_tokens == 1) {
        return;
    }
    int32_t each = workers_of(reader);
    for (int32_t readers = 1; readers * each + workers_of(writer) <= scenario->gpus; readers++) {
        int32_t writers = (scenario->gpus - readers * each) / workers_of(writer);
        keep_better(best, two_pools(scenario, reader, readers, writer, writers));
    }
}

int32_t forecast_most_ranks(const struct scenario *scenario) {
    int32_t experts = MAX(scenario->replica.config->moe.experts, 1);
    return MIN(MIN(scenario->gpus, COST_MOST_WORKERS), experts);
}

// A lone worker if one will do.
static struct kind smallest_that_fits(const struct scenario *scenario) {
    struct kind kind = describe_group(scenario, 1);
    for (int32_t ranks = 2; kind.sequences == 0 && ranks <= forecast_most_ranks(scenario);
         ranks++) {
        kind = describe_group(scenario, ranks);
    }
    return kind;
}

// The prefill pool gets the smallest groups, since exchanges cost it most.
static void try_groups(const struct scenario *scenario, const struct kind *smallest,
                       struct forecast *best) {
    for (int32_t ranks = 2; ranks <= forecast_most_ranks(scenario); ranks++) {
        struct kind group = describe_group(scenario, ranks);
        if (group.sequences > 0) {
            keep_better(best, one_pool(scenario, &group));
            try_splits(scenario, smallest, &group, best);
        }
    }
}

static void try_pipelines(const struct scenario *scenario, const struct kind *writer,
                          struct forecast *best) {
    int32_t most = MIN(scenario->gpus - workers_of(writer), COST_MOST_WORKERS);
    for (int32_t stages = 2; stages <= most; stages++) {
        struct kind pipeline = describe_pipeline(scenario, stages);
        try_splits(scenario, &pipeline, writer, best);
    }
}

struct forecast forecast_best(const struct scenario *scenario, enum family family) {
    struct forecast best = {0};
    struct kind smallest = smallest_that_fits(scenario);
    bool lone_fits = smallest.sequences > 0 && smallest.replica.ranks == 1;
    if (family == FAMILY_GROUPS) {
        try_groups(scenario, &smallest, &best);
    } else if (family == FAMILY_STAGES) {
        try_pipelines(scenario, &smallest, &best);
    } else if (family == FAMILY_SPLIT && lone_fits) {
        try_splits(scenario, &smallest, &smallest, &best);
    } else if (lone_fits) {
        best = one_pool(scenario, &smallest);
    }
    if (best.tokens_per_s > 0) {
        best.request_s =
            (double)scenario->concurrency * scenario->output_tokens / best.tokens_per_s;
    }
    return best;
}

bool forecast_beats(const struct forecast *other, const struct forecast *simpler) {
    return other->tokens_per_s > simpler->tokens_per_s * TRUSTED_GAIN;
}
