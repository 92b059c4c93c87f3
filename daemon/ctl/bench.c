#include <errno.h>
#include <string.h>

#include "common/arith.h"
#include "common/clock.h"
#include "daemon/ctl/commands.h"
#include "daemon/ctl/input.h"
#include "daemon/ctl/load.h"
#include "daemon/ctl/output.h"
#include "daemon/ctl/units.h"

enum {
    MAX_REQUESTS = 10000000,
    REQUESTS_PER_STREAM = 4,
    REQUESTS_AT_A_RATE = 100,
    WARM_UP_OUTPUT_TOKENS = 8,
};

static const struct {
    const char *key;
    const char *label;
} measures[MEASURE_COUNT] = {
    [MEASURE_FIRST_TOKEN] = {"first_token_ms", "first token"},
    [MEASURE_PER_TOKEN] = {"per_token_ms", "per token"},
    [MEASURE_BETWEEN_TOKENS] = {"between_tokens_ms", "between tokens"},
    [MEASURE_REQUEST] = {"request_ms", "whole request"},
    [MEASURE_QUEUE] = {"queue_ms", "queue"},
    [MEASURE_PREFILL] = {"prefill_ms", "prefill"},
    [MEASURE_TRANSFER] = {"transfer_ms", "transfer"},
};

struct options {
    struct load load;
    struct token_list levels; // Of concurrency.
    int64_t warm_ups;
    int64_t seed;
    bool json;
    const char *output;
};

static enum status parse(struct client *client, struct options *options, int argc, char **argv,
                         struct error *error) {
    struct load *load = &options->load;
    const char *levels = NULL;
    const struct flag flags[] = {
        {"concurrency", "N,...",
         "Requests open at once, a run for each; 1, or no limit with --rate", .string = &levels},
        {"rate", "X", "Poisson arrivals a second", .real = &load->rate, .least = 1e-3, .most = 1e6},
        {"requests", "N", "In each run; 4 for each open at once, or 100 with --rate",
         .integer = &load->requests, .least = 1, .most = MAX_REQUESTS},
        {"prompt-tokens", "N", "The length of each prompt", .integer = &load->prompt_tokens,
         .least = 1, .most = INT32_MAX},
        {"output-tokens", "N", "The length of each answer", .integer = &load->output_tokens,
         .least = 1, .most = INT32_MAX},
        {"temperature", "X", "0 is greedy", .real = &load->temperature, .most = 100},
        {"warmup", "N", "Untimed requests to send first", .integer = &options->warm_ups,
         .most = MAX_REQUESTS},
        {"seed", "N", "For prompts and arrivals; new each time, so that nothing is cached",
         .integer = &options->seed, .most = INT32_MAX},
        {"json", NULL, "Print JSON in place of the table", .toggle = &options->json},
        {"output", "FILE", "Write the JSON to a file too", .string = &options->output},
    };
    struct command command = {
        .usage = "deltactl bench [options]",
        .summary = "Sends random token prompts, checks the length of every answer, and reports\n"
                   "latency and throughput as this client saw them.",
        .flags = flags,
        .flag_count = COUNT_OF(flags),
    };
    if (client_parse(client, command, &argc, argv, error) != STATUS_OK) {
        return error->status;
    }
    if (levels == NULL) {
        token_list_push(&options->levels, load->rate > 0 ? MAX_REQUESTS : 1);
    } else if (input_numbers("concurrency", levels, &options->levels, error) != STATUS_OK) {
        return error->status;
    }
    for (size_t i = 0; i < options->levels.count; i++) {
        if (options->levels.ids[i] < 1 || options->levels.ids[i] > MAX_REQUESTS) {
            return error_set(error, STATUS_INVALID_ARGUMENT, "--concurrency is from 1 to %d",
                             MAX_REQUESTS);
        }
    }
    return STATUS_OK;
}

static double per_second(const struct load_result *result, int64_t each) {
    return (double)(result->completed * each) / result->seconds;
}

static json_t *run_json(const struct load *load, struct load_result *result) {
    json_t *run = json_pack(
        "{so so sI sI sI sI sf sf sf sf sI sI ss?}", "concurrency",
        load->concurrency < MAX_REQUESTS ? json_integer(load->concurrency) : json_null(), "rate",
        load->rate > 0 ? json_real(load->rate) : json_null(), "prompt_tokens",
        (json_int_t)load->prompt_tokens, "output_tokens", (json_int_t)load->output_tokens,
        "completed", (json_int_t)result->completed, "failed", (json_int_t)result->failed, "seconds",
        result->seconds, "requests_per_s", per_second(result, 1), "prompt_tokens_per_s",
        per_second(result, load->prompt_tokens), "output_tokens_per_s",
        per_second(result, load->output_tokens), "cached_tokens", (json_int_t)result->cached_tokens,
        "transfer_bytes", (json_int_t)result->transfer_bytes, "transport",
        result->transfer_bytes > 0 ? result->transport : NULL);
    for (int i = 0; i < MEASURE_COUNT; i++) {
        json_t *value = json_null();
        if (result->milliseconds[i].count > 0) {
            struct summary summary = samples_summarize(&result->milliseconds[i]);
            value = json_pack("{sf sf sf sf sf}", "mean", summary.mean, "p50", summary.p50, "p90",
                              summary.p90, "p99", summary.p99, "max", summary.max);
        }
        json_object_set_new(run, measures[i].key, value);
    }
    return run;
}

static void print_run(const struct load *load, struct load_result *result) {
    printf("\n");
    if (load->rate > 0) {
        printf("%g arrivals a second, ", load->rate);
    }
    if (load->concurrency < MAX_REQUESTS) {
        printf("concurrency %jd, ", (intmax_t)load->concurrency);
    }
    output_line(stdout, "%jd tokens in, %jd out: %jd done and %jd failed in %.2f s",
                (intmax_t)load->prompt_tokens, (intmax_t)load->output_tokens,
                (intmax_t)result->completed, (intmax_t)result->failed, result->seconds);
    output_line(stdout, "  a second: %.2f requests, %.0f prompt tokens, %.1f output tokens",
                per_second(result, 1), per_second(result, load->prompt_tokens),
                per_second(result, load->output_tokens));
    if (result->cached_tokens > 0) {
        output_line(stdout, "  %jd prompt tokens came from the cache",
                    (intmax_t)result->cached_tokens);
    }
    if (result->transfer_bytes > 0) {
        output_line(stdout, "  %zu hand-offs moved %.1f MB by %s",
                    result->milliseconds[MEASURE_TRANSFER].count,
                    (double)result->transfer_bytes / BYTES_PER_MB, result->transport);
    }
    output_line(stdout, "  %-14s %10s %10s %10s %10s %10s", "ms", "mean", "p50", "p90", "p99",
                "max");
    for (int i = 0; i < MEASURE_COUNT; i++) {
        if (result->milliseconds[i].count > 0) {
            struct summary summary = samples_summarize(&result->milliseconds[i]);
            output_line(stdout, "  %-14s %10.2f %10.2f %10.2f %10.2f %10.2f", measures[i].label,
                        summary.mean, summary.p50, summary.p90, summary.p99, summary.max);
        }
    }
}

static enum status verdict(const struct load_result *result, struct error *error) {
    if (result->failed == 0) {
        return STATUS_OK;
    }
    *error = result->first_failure;
    return error_prefix(error, "%jd of %jd requests failed; the first", (intmax_t)result->failed,
                        (intmax_t)(result->failed + result->completed));
}

static enum status warm_up(struct client *client, const struct options *options,
                           struct error *error) {
    struct load load = options->load;
    load.requests = options->warm_ups;
    load.concurrency = 1;
    load.rate = 0;
    load.output_tokens = MIN(load.output_tokens, WARM_UP_OUTPUT_TOKENS);
    struct load_result result;
    load_run(client, &load, &result);
    load_release(&result);
    return verdict(&result, error);
}

// Stops after a run in which a request failed.
static enum status run_levels(struct client *client, const struct options *options, json_t *runs,
                              struct error *error) {
    enum status status = warm_up(client, options, error);
    for (size_t i = 0; status == STATUS_OK && i < options->levels.count; i++) {
        struct load load = options->load;
        load.concurrency = options->levels.ids[i];
        if (load.requests == 0) {
            load.requests =
                load.rate > 0 ? REQUESTS_AT_A_RATE : REQUESTS_PER_STREAM * load.concurrency;
        }
        struct load_result result;
        load_run(client, &load, &result);
        json_array_append_new(runs, run_json(&load, &result));
        if (!options->json) {
            print_run(&load, &result);
        }
        status = verdict(&result, error);
        load_release(&result);
    }
    return status;
}

static enum status measure(struct client *client, struct options *options,
                           const Deltad__V1__ModelInfo *model, struct error *error) {
    struct load *load = &options->load;
    if (load->prompt_tokens + load->output_tokens > model->max_model_len) {
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "--prompt-tokens and --output-tokens add up to more than the server's %u",
                         model->max_model_len);
    }
    FILE *file = options->output != NULL ? fopen(options->output, "we") : NULL;
    if (options->output != NULL && file == NULL) {
        return error_set(error, STATUS_INVALID_ARGUMENT, "%s: %s", options->output,
                         strerror(errno));
    }
    if (!options->json) {
        output_line(stdout, "%s%s, deltad %s", model->name,
                    model->synthetic_weights ? " (synthetic weights)" : "", model->version);
    }
    json_t *runs = json_array();
    enum status status = run_levels(client, options, runs, error);
    json_t *report = json_pack("{so sI so}", "model", output_message_json(&model->base), "seed",
                               (json_int_t)options->seed, "runs", runs);
    if (options->json) {
        output_json(stdout, report);
    }
    if (file != NULL) {
        output_json(file, report);
        if (fclose(file) != 0) {
            status = error_set(error, STATUS_DATA_LOSS, "%s: %s", options->output, strerror(errno));
        }
    }
    json_decref(report);
    return status;
}

enum status command_bench(struct client *client, int argc, char **argv, struct error *error) {
    unsigned short random_state[3];
    struct options options = {
        .load = {.prompt_tokens = 1024, .output_tokens = 128, .random_state = random_state},
        .warm_ups = 1,
        .seed = -1,
    };
    Deltad__V1__ModelInfo *model = NULL;
    enum status status = parse(client, &options, argc, argv, error);
    if (status == STATUS_OK) {
        status = client_open(client, error);
    }
    if (status == STATUS_OK) {
        status = load_get_model(client, &model, error);
    }
    if (status == STATUS_OK) {
        options.seed = options.seed >= 0 ? options.seed : clock_now_ns() % INT32_MAX;
        load_seed(random_state, (uint64_t)options.seed);
        options.load.vocab_size = model->vocab_size;
        status = measure(client, &options, model, error);
    }
    client_release((ProtobufCMessage *)model);
    token_list_release(&options.levels);
    return status;
}
