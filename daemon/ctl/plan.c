// Prints what fits some GPUs, how each layout is predicted to do, and which to use.
#include <stdlib.h>

#include "common/arith.h"
#include "common/limits.h"
#include "common/model_folder.h"
#include "daemon/ctl/commands.h"
#include "daemon/ctl/units.h"
#include "daemon/plan/forecast.h"

#define BYTES_PER_GIGABIT (1e9 / 8)

enum {
    MOST_TOKENS = 1 << 28,
    MOST_CONCURRENCY = 1 << 20,
    BUSY_CLIENTS_PER_GPU = 256,
};

static const char *const gpu_names[] = {"h200", "h100", NULL};
static const struct gpu *const gpus[] = {&cost_h200, &cost_h100};
static const char *const cache_types[] = {"auto", "fp8", NULL};
static const double DEFAULT_MEMORY_SHARE = 0.9;

static const char *type_name(const struct scenario *scenario) {
    return scenario->replica.fp8_experts ? "FP8" : "bf16";
}

static void print_fits(const struct scenario *scenario) {
    int32_t most = forecast_most_ranks(scenario);
    for (int32_t ranks = 1; ranks <= most; ranks = ranks < most ? MIN(2 * ranks, most) : most + 1) {
        struct fit fit = forecast_fit(scenario, ranks);
        printf("  %-7s %5d %7.1f GB", type_name(scenario), ranks, fit.weight_bytes / BYTES_PER_GB);
        if (fit.context_tokens == 0) {
            puts("   does not fit");
        } else {
            printf(" %7.1f GB %10d %10d\n", fit.cache_bytes / BYTES_PER_GB, fit.context_tokens,
                   fit.sequences);
        }
    }
}

static void print_pools(const struct forecast *forecast) {
    printf("--prefill %d --decode %d", forecast->prefill.replicas, forecast->decode.replicas);
    if (forecast->decode.ranks > 1) {
        printf(" --expert-parallel %d", forecast->decode.ranks);
    }
    if (forecast->prefill.stages > 0) {
        printf(" --prefill-stages %d", forecast->prefill.stages);
    } else if (forecast->prefill.ranks != forecast->decode.ranks) {
        printf(" --prefill-expert-parallel %d", forecast->prefill.ranks);
    }
}

// The families are in order of simplicity.
static struct forecast choose(const struct forecast forecasts[FAMILY_COUNT]) {
    struct forecast chosen = {0};
    for (int family = 0; family < FAMILY_COUNT; family++) {
        if (forecast_beats(&forecasts[family], &chosen)) {
            chosen = forecasts[family];
        }
    }
    return chosen;
}

static void print_forecast(const struct scenario *scenario, const struct forecast *forecast) {
    printf("  %-7s %11.0f %7.2f %7.0f %9.0f %9.0f  ", type_name(scenario),
           forecast->first_token_s * MS_PER_S, forecast->step_s * MS_PER_S,
           forecast->pause_s * MS_PER_S, forecast->request_s * MS_PER_S, forecast->tokens_per_s);
    print_pools(forecast);
    putchar('\n');
}

static void print_flags(const struct scenario *scenario, const struct forecast *forecast) {
    printf("  deltad serve --model DIR ");
    print_pools(forecast);
    printf("%s%s", scenario->replica.fp8_experts ? " --quantization fp8" : "",
           scenario->replica.config->fp8_cache ? " --kv-cache-dtype fp8" : "");
    if (scenario->memory_share != DEFAULT_MEMORY_SHARE) {
        printf(" --gpu-memory-utilization %g", scenario->memory_share);
    }
    putchar('\n');
}

static bool groups_win(struct scenario scenario, int32_t concurrency) {
    scenario.concurrency = concurrency;
    struct forecast replicas = forecast_best(&scenario, FAMILY_REPLICAS);
    struct forecast groups = forecast_best(&scenario, FAMILY_GROUPS);
    return forecast_beats(&groups, &replicas);
}

// Tries the same requests from the given number of clients, and from each power of two.
static void print_when_groups_win(const struct scenario *scenario) {
    bool wins = groups_win(*scenario, scenario->concurrency);
    int32_t first = wins ? scenario->concurrency : INT32_MAX;
    int32_t last = wins ? scenario->concurrency : 0;
    int32_t most = BUSY_CLIENTS_PER_GPU * scenario->gpus;
    for (int32_t clients = 1; clients <= most; clients *= 2) {
        if (groups_win(*scenario, clients)) {
            first = MIN(first, clients);
            last = MAX(last, clients);
        }
    }
    printf("  On this link, plain replicas should beat or match expert parallelism ");
    if (last == 0) {
        puts("at any concurrency.");
    } else if (last * 2 > most) {
        printf("below about %d requests at once.\n", first);
    } else {
        printf("below about %d requests at once, and above %d.\n", first, last);
    }
}

// The weights in one type.
struct variant {
    struct scenario scenario;
    struct forecast forecasts[FAMILY_COUNT];
    struct forecast chosen;
};

static void print_advice(const struct variant *variant) {
    printf("\nUse, %s:\n", variant->scenario.replica.fp8_experts
                               ? "with FP8 experts, which change the answers slightly"
                               : "in bf16");
    print_flags(&variant->scenario, &variant->chosen);
    if (variant->forecasts[FAMILY_REPLICAS].tokens_per_s == 0) {
        puts("  Plain replicas cannot serve this: one GPU does not hold the model and a request.");
    } else if (variant->forecasts[FAMILY_GROUPS].tokens_per_s > 0) {
        print_when_groups_win(&variant->scenario);
    }
}

static enum status report(const struct scenario *scenario, struct error *error) {
    struct variant variants[] = {{.scenario = *scenario}, {.scenario = *scenario}};
    variants[1].scenario.replica.fp8_experts = true;
    struct variant *end = variants + (scenario->replica.config->moe.experts > 0 ? 2 : 1);
    bool any_fits = false;
    puts("\nWhat fits on each GPU\n  experts group    weights      cache    context  sequences");
    for (struct variant *each = variants; each < end; each++) {
        print_fits(&each->scenario);
        for (int family = 0; family < FAMILY_COUNT; family++) {
            each->forecasts[family] = forecast_best(&each->scenario, family);
        }
        each->chosen = choose(each->forecasts);
        any_fits = any_fits || each->chosen.tokens_per_s > 0;
    }
    if (!any_fits) {
        return error_set(error, STATUS_RESOURCE_EXHAUSTED,
                         "no layout holds the model and a request of %d tokens; try more or larger "
                         "GPUs, a higher --gpu-memory-utilization, or shorter requests",
                         scenario->prompt_tokens + scenario->output_tokens);
    }
    puts("\nPredicted, not measured; times in ms\n"
         "  experts first token    step   pause   request  tokens/s  layout");
    for (struct variant *each = variants; each < end; each++) {
        for (int family = 0; family < FAMILY_COUNT; family++) {
            if (each->forecasts[family].tokens_per_s > 0) {
                print_forecast(&each->scenario, &each->forecasts[family]);
            }
        }
    }
    for (struct variant *each = variants; each < end; each++) {
        if (each->chosen.tokens_per_s > 0) {
            print_advice(each);
        }
    }
    puts("\nThe predictions rest on kernel times of the 48B model on one H200. Speed on an H100,\n"
         "and between GPUs, has not been measured. Check your choice with deltactl bench.");
    return STATUS_OK;
}

struct plan_options {
    const char *model;
    int gpu;
    int64_t gpus;
    double link_gbps;
    int64_t prompt_tokens;
    int64_t output_tokens;
    int64_t concurrency;
    int fp8_cache;
    double memory_share;
};

static enum status parse(int argc, char **argv, struct plan_options *to, struct error *error) {
    const struct flag flags[] = {
        {"model", "DIR", "A folder with config.json, or a repo id in the Hugging Face cache",
         .required = true, .string = &to->model},
        {"gpu", NULL, "The type of GPU", .choice = &to->gpu, .choices = gpu_names},
        {"gpus", "N", "How many", .integer = &to->gpus, .least = 1, .most = LIMIT_WORKERS / 2.0},
        {"link-gbps", "GBITS", "What each GPU can send to others; NVLink is about 3600",
         .real = &to->link_gbps, .least = 1, .most = 1e5},
        {"prompt-tokens", "N", "The length of each prompt", .integer = &to->prompt_tokens,
         .least = 1, .most = MOST_TOKENS},
        {"output-tokens", "N", "The length of each answer", .integer = &to->output_tokens,
         .least = 1, .most = MOST_TOKENS},
        {"concurrency", "N", "Requests at once, over all the GPUs", .integer = &to->concurrency,
         .least = 1, .most = MOST_CONCURRENCY},
        {"kv-cache-dtype", NULL, "As for deltad serve", .choice = &to->fp8_cache,
         .choices = cache_types},
        {"gpu-memory-utilization", "SHARE", "As for deltad serve", .real = &to->memory_share,
         .least = 0.01, .most = 1},
    };
    const struct command command = {
        .usage = "deltactl plan --model DIR [options]",
        .summary = "Shows what fits some GPUs, predicts latency and throughput for a workload,\n"
                   "and chooses a layout. It needs no server, GPU or weights.",
        .flags = flags,
        .flag_count = COUNT_OF(flags),
    };
    return flags_parse(&command, &argc, argv, error);
}

static enum status load_config(const struct plan_options *options, struct model_config *config,
                               struct error *error) {
    char *folder = NULL;
    if (model_folder_resolve(options->model, &folder, error) != STATUS_OK) {
        return error->status;
    }
    enum status status = model_config_load(folder, config, error);
    free(folder);
    config->fp8_cache = options->fp8_cache;
    int64_t tokens = options->prompt_tokens + options->output_tokens;
    if (status == STATUS_OK && tokens > config->context_tokens) {
        return error_set(
            error, STATUS_INVALID_ARGUMENT,
            "--prompt-tokens and --output-tokens make %jd, and the model's limit is %d",
            (intmax_t)tokens, config->context_tokens);
    }
    return status;
}

enum status command_plan(struct client *client, int argc, char **argv, struct error *error) {
    (void)client;
    struct plan_options options = {.gpus = 1,
                                   .link_gbps = 400,
                                   .prompt_tokens = 4096,
                                   .output_tokens = 512,
                                   .concurrency = 16,
                                   .memory_share = DEFAULT_MEMORY_SHARE};
    struct model_config config = {0};
    if (parse(argc, argv, &options, error) != STATUS_OK ||
        load_config(&options, &config, error) != STATUS_OK) {
        return error->status;
    }
    struct state_layout layout;
    state_layout_init(&layout, &config, 0);
    struct scenario scenario = {
        .replica = {.config = &config,
                    .layout = &layout,
                    .gpu = *gpus[options.gpu],
                    .link_bytes_per_s = options.link_gbps * BYTES_PER_GIGABIT,
                    .ranks = 1},
        .gpus = (int32_t)options.gpus,
        .memory_share = options.memory_share,
        .prompt_tokens = (int32_t)options.prompt_tokens,
        .output_tokens = (int32_t)options.output_tokens,
        .concurrency = (int32_t)options.concurrency,
    };
    printf("%d x %s at %g Gb/s; %d requests at once, of %d prompt and %d output tokens\n",
           scenario.gpus, gpu_names[options.gpu], options.link_gbps, scenario.concurrency,
           scenario.prompt_tokens, scenario.output_tokens);
    return report(&scenario, error);
}
