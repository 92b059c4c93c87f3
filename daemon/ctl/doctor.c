// Shows what each worker found of its host, and times a real hand-off.
#include <string.h>

#include "common/arith.h"
#include "common/clock.h"
#include "daemon/ctl/commands.h"
#include "daemon/ctl/known_prompts.h"
#include "daemon/ctl/load.h"
#include "daemon/ctl/output.h"
#include "daemon/ctl/units.h"
#include "daemon/ctl/workers.h"

enum {
    PROBE_REQUESTS = 2, // The first may have to connect.
    PROBE_OUTPUT_TOKENS = 2,
};

struct tally {
    int problems;
    int prefill_workers;
    int decode_workers;
};

static const char *mark(struct tally *tally, bool is_problem) {
    tally->problems += is_problem;
    return is_problem ? "PROBLEM" : "ok     ";
}

static void examine_worker(const Deltad__V1__Worker *worker, struct tally *tally) {
    bool is_ready = strcmp(worker->state, "ready") == 0;
    output_line(stdout, "%s %s %s", worker->address, worker->role, worker->device);
    output_line(stdout, "  %s %s%s%s",
                mark(tally, !is_ready && strcmp(worker->state, "draining") != 0), worker->state,
                worker->detail[0] != '\0' ? ": " : "", worker->detail);
    for (size_t i = 0; i < worker->n_findings; i++) {
        const Deltad__V1__Finding *finding = worker->findings[i];
        output_line(stdout, "  %s %s", mark(tally, finding->is_problem), finding->detail);
    }
    if (is_ready && strcmp(worker->role, "prefill") == 0) {
        tally->prefill_workers++;
    } else if (is_ready) {
        tally->decode_workers++;
    }
}

static void report_hand_off(struct load_result *result, int64_t prompt_tokens,
                            struct tally *tally) {
    struct samples *times = &result->milliseconds[MEASURE_TRANSFER];
    if (result->failed > 0) {
        output_line(stdout, "  %s a request failed: %s", mark(tally, true),
                    result->first_failure.message);
    } else if (times->count == 0) {
        output_line(
            stdout,
            "  %s no state moved for a prompt of %jd tokens; give --prompt-tokens above the "
            "server's --disaggregate-above, and if it is, read the decode workers' logs",
            mark(tally, true), (intmax_t)prompt_tokens);
    } else {
        double megabytes = (double)result->transfer_bytes / (double)times->count / BYTES_PER_MB;
        double best_ms = MIN(times->values[0], times->values[times->count - 1]);
        output_line(stdout, "  %s %jd tokens: %.2f MB by %s in %.2f ms, %.2f GB/s",
                    mark(tally, false), (intmax_t)prompt_tokens, megabytes, result->transport,
                    best_ms, megabytes / best_ms);
    }
}

static enum status time_hand_off(struct client *client, int64_t prompt_tokens, struct tally *tally,
                                 struct error *error) {
    output_line(stdout, "hand-off");
    if (tally->decode_workers == 0) {
        output_line(stdout, "  %s no worker is ready to decode; read the workers' logs",
                    mark(tally, true));
        return STATUS_OK;
    }
    if (tally->prefill_workers == 0) {
        output_line(stdout, "  %s none to measure, with no prefill worker ready",
                    mark(tally, false));
        return STATUS_OK;
    }
    Deltad__V1__ModelInfo *model;
    if (load_get_model(client, &model, error) != STATUS_OK) {
        return error->status;
    }
    unsigned short random_state[3];
    load_seed(random_state, (uint64_t)clock_now_ns());
    struct load load = {
        .requests = PROBE_REQUESTS,
        .concurrency = 1,
        .prompt_tokens =
            MAX(1, MIN(prompt_tokens, (int64_t)model->max_model_len - PROBE_OUTPUT_TOKENS)),
        .output_tokens = PROBE_OUTPUT_TOKENS,
        .vocab_size = model->vocab_size,
        .random_state = random_state,
    };
    client_release(&model->base);
    struct load_result result;
    load_run(client, &load, &result);
    report_hand_off(&result, load.prompt_tokens, tally);
    load_release(&result);
    return STATUS_OK;
}

static enum status examine_cluster(struct client *client, int64_t prompt_tokens,
                                   struct error *error) {
    Deltad__V1__ListWorkersResponse *list;
    if (workers_list(client, &list, error) != STATUS_OK) {
        return error->status;
    }
    struct tally tally = {0};
    for (size_t i = 0; i < list->n_workers; i++) {
        examine_worker(list->workers[i], &tally);
    }
    for (size_t i = 0; i < list->n_absent; i++) {
        examine_worker(list->absent[i], &tally);
    }
    client_release(&list->base);
    if (time_hand_off(client, prompt_tokens, &tally, error) != STATUS_OK) {
        return error->status;
    }
    if (tally.problems > 0) {
        return error_set(error, STATUS_FAILED_PRECONDITION, "found %d problem%s", tally.problems,
                         tally.problems > 1 ? "s" : "");
    }
    return STATUS_OK;
}

enum status command_doctor(struct client *client, int argc, char **argv, struct error *error) {
    int64_t prompt_tokens = 8192;
    bool checks_model = false;
    const struct flag flags[] = {
        {"prompt-tokens", "N", "The length of the prompt whose state is moved",
         .integer = &prompt_tokens, .least = 1, .most = INT32_MAX},
        {"model", NULL, "Instead, compare tokens and replies with the published model's",
         .toggle = &checks_model},
    };
    struct command command = {
        .usage = "deltactl doctor [options]",
        .summary =
            "Shows each worker's UCX, RDMA ports, locked-memory limit and path to GPU memory,\n"
            "with remedies, and times a real hand-off. Fails if it finds a problem.",
        .flags = flags,
        .flag_count = COUNT_OF(flags),
    };
    if (client_parse(client, command, &argc, argv, error) != STATUS_OK ||
        client_open(client, error) != STATUS_OK) {
        return error->status;
    }
    return checks_model ? known_prompts_check(client, error)
                        : examine_cluster(client, prompt_tokens, error);
}
