#include <inttypes.h>
#include <stdio.h>

#include "common/arith.h"
#include "daemon/api/internal.h"

static const double bounds_s[HISTOGRAM_BOUNDS] = {
    0.001, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15,
    0.25,  0.5,   0.75,  1,     2.5,    5,    10,   20,   40,   80,    160, 640,
};

static void observe(struct histogram *histogram, int64_t duration_ns) {
    double seconds = (double)duration_ns / NS_PER_S;
    size_t bucket = 0;
    while (bucket < HISTOGRAM_BOUNDS && seconds > bounds_s[bucket]) {
        bucket++;
    }
    histogram->counts[bucket]++;
    histogram->sum_s += seconds;
}

void metrics_count_first_token(struct metrics *metrics, int64_t wait_ns) {
    observe(&metrics->first_token, wait_ns);
}

void metrics_count_request(struct metrics *metrics, const struct request_summary *summary,
                           int32_t choice_count) {
    observe(&metrics->whole_request, summary->timings.total_ns);
    int64_t later_tokens = summary->completion_tokens - choice_count;
    if (later_tokens > 0) {
        observe(&metrics->per_token, summary->timings.decode_ns * choice_count / later_tokens);
    }
}

void metrics_count_transfer(struct metrics *metrics, const struct transfer_report *transfer) {
    if (transfer->status != STATUS_OK) {
        metrics->transfer_failures += transfer->status != STATUS_CANCELLED;
        metrics->digest_failures += transfer->status == STATUS_DATA_LOSS;
        return;
    }
    observe(&metrics->transfer, transfer->duration_ns);
    size_t at = 0;
    while (at < metrics->transport_count &&
           strcmp(metrics->transports[at].name, transfer->transport) != 0) {
        at++;
    }
    if (at == MOST_TRANSPORTS) {
        return;
    }
    if (at == metrics->transport_count) {
        memcpy(metrics->transports[metrics->transport_count++].name, transfer->transport,
               TRANSPORT_NAME_BYTES);
    }
    metrics->transports[at].bytes += transfer->bytes;
}

// ---- Prometheus's text format ----

struct page {
    struct text_buffer *text;
    const char *model;
    const char *name; // Of the metric being written.
};

static void write_label(struct text_buffer *text, const char *key, const char *value) {
    text_printf(text, "%s=\"", key);
    for (; *value != '\0'; value++) {
        if (*value == '"' || *value == '\\' || *value == '\n') {
            text_printf(text, "\\%c", *value == '\n' ? 'n' : *value);
        } else {
            text_append(text, (struct text_span){value, 1});
        }
    }
    text_append_string(text, "\"");
}

static void begin_metric(struct page *page, const char *name, const char *type, const char *help) {
    page->name = name;
    text_printf(page->text, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
}

// `labels` is key, value, key, value..., NULL; or NULL.
static void write_sample(struct page *page, const char *suffix, const char *const *labels,
                         double value) {
    text_printf(page->text, "%s%s{", page->name, suffix);
    write_label(page->text, "model_name", page->model);
    for (; labels != NULL && *labels != NULL; labels += 2) {
        text_append_string(page->text, ",");
        write_label(page->text, labels[0], labels[1]);
    }
    text_printf(page->text, "} %.16g\n", value);
}

static void write_gauge(struct page *page, const char *name, const char *help, double value) {
    begin_metric(page, name, "gauge", help);
    write_sample(page, "", NULL, value);
}

static void write_counter(struct page *page, const char *name, const char *help, uint64_t value) {
    begin_metric(page, name, "counter", help);
    write_sample(page, "", NULL, (double)value);
}

static void write_histogram(struct page *page, const char *name, const char *help,
                            const struct histogram *histogram) {
    begin_metric(page, name, "histogram", help);
    uint64_t count = 0;
    for (size_t i = 0; i <= HISTOGRAM_BOUNDS; i++) {
        char bound[32] = "+Inf";
        if (i < HISTOGRAM_BOUNDS) {
            snprintf(bound, sizeof bound, "%g", bounds_s[i]);
        }
        count += histogram->counts[i];
        write_sample(page, "_bucket", (const char *[]){"le", bound, NULL}, (double)count);
    }
    write_sample(page, "_sum", NULL, histogram->sum_s);
    write_sample(page, "_count", NULL, (double)count);
}

static void write_load(struct page *page, const struct service *service) {
    struct service_load load = service_load(service);
    write_gauge(page, "vllm:num_requests_running", "Sequences admitted on workers.", load.running);
    write_gauge(page, "vllm:num_requests_waiting", "Sequences that wait for room.", load.waiting);
    write_gauge(page, "vllm:kv_cache_usage_perc",
                "The fuller of pages and state slots, from 0 to 1.", load.cache_usage);

    char block_size[32];
    char blocks[32];
    snprintf(block_size, sizeof block_size, "%d", PREFIX_PAGE_TOKENS);
    snprintf(blocks, sizeof blocks, "%" PRId64, load.total_tokens / PREFIX_PAGE_TOKENS);
    bool caching = coordinator_summarize(cluster_core(service->cluster)).model.prefix_caching;
    begin_metric(page, "vllm:cache_config_info", "gauge", "The size of the latent cache.");
    write_sample(page, "",
                 (const char *[]){"block_size", block_size, "num_gpu_blocks", blocks,
                                  "enable_prefix_caching", caching ? "True" : "False", NULL},
                 1);
}

static void write_fleet(struct page *page, const struct cluster *cluster) {
    int32_t in_service[POOL_DECODE + 1] = {0};
    int64_t backlog_ns = 0;
    for (size_t i = 0; i < cluster_size(cluster); i++) {
        const struct member_view *member = cluster_worker(cluster, i).member;
        if (member != NULL) {
            in_service[member->hello.pool] += member->in_service;
            backlog_ns += member->load.backlog_ns;
        }
    }
    write_gauge(page, "deltad_prefill_backlog_seconds",
                "Predicted time of the prefill work that workers hold, summed.",
                (double)backlog_ns / NS_PER_S);
    begin_metric(page, "deltad_workers", "gauge", "Workers in service.");
    for (enum pool pool = POOL_BOTH; pool <= POOL_DECODE; pool++) {
        write_sample(page, "", (const char *[]){"role", pool_name(pool), NULL}, in_service[pool]);
    }
    struct coordinator_summary summary = coordinator_summarize(cluster_core(cluster));
    write_counter(page, "deltad_migrations_total", "Running sequences moved to another worker.",
                  summary.migrations);
    write_counter(page, "deltad_recoveries_total", "Sequences placed again after a failure.",
                  summary.recoveries);
}

static void write_experts(struct page *page, const struct cluster *cluster) {
    static const char *const by_rank[][2] = {
        {"deltad_rank_tokens_total", "Tokens taken by the routed experts that a worker holds."},
        {"deltad_exchange_bytes_total", "Sent to the other ranks of its group."},
        {"deltad_exchange_seconds_total", "That its steps waited for exchanges and slower ranks."},
    };
    char number[32];
    size_t count = 0;
    const uint64_t *tokens = cluster_expert_tokens(cluster, &count);
    begin_metric(page, "deltad_expert_tokens_total", "counter",
                 "Tokens taken by the routed expert of this number, over all layers.");
    for (size_t expert = 0; expert < count; expert++) {
        snprintf(number, sizeof number, "%zu", expert);
        write_sample(page, "", (const char *[]){"expert", number, NULL}, (double)tokens[expert]);
    }
    for (size_t metric = 0; metric < COUNT_OF(by_rank); metric++) {
        begin_metric(page, by_rank[metric][0], "counter", by_rank[metric][1]);
        for (size_t i = 0; i < cluster_size(cluster); i++) {
            struct worker_view worker = cluster_worker(cluster, i);
            struct rank_totals totals = worker.totals;
            double values[] = {(double)totals.expert_tokens, (double)totals.exchange_bytes,
                               (double)totals.exchange_ns / NS_PER_S};
            snprintf(number, sizeof number, "%d", totals.rank);
            if (totals.expert_tokens + totals.exchange_bytes + totals.exchange_ns > 0) {
                write_sample(page, "",
                             (const char *[]){"worker", worker.address, "rank", number, NULL},
                             values[metric]);
            }
        }
    }
}

static void write_requests(struct page *page, const struct metrics *metrics) {
    static const char *const reasons[] = {
        [FINISH_STOP] = "stop", [FINISH_LENGTH] = "length", [FINISH_TOOL_CALLS] = "tool_calls"};
    begin_metric(page, "vllm:request_success_total", "counter", "Answers finished.");
    for (enum finish_reason reason = FINISH_STOP; reason <= FINISH_TOOL_CALLS; reason++) {
        write_sample(page, "", (const char *[]){"finished_reason", reasons[reason], NULL},
                     (double)metrics->finishes[reason]);
    }
    write_counter(page, "deltad_requests_failed_total", "Requests refused, or ended by an error.",
                  metrics->failed_requests);
    write_counter(page, "deltad_requests_cancelled_total", "Requests that their clients left.",
                  metrics->cancelled_requests);
    write_counter(page, "vllm:prompt_tokens_total", "Prompt tokens read.", metrics->prompt_tokens);
    write_counter(page, "deltad_cached_tokens_total", "Those of them that were not computed again.",
                  metrics->cached_tokens);
    write_counter(page, "vllm:generation_tokens_total", "Tokens generated.",
                  metrics->generation_tokens);
    write_histogram(page, "vllm:time_to_first_token_seconds", "From arrival to the first token.",
                    &metrics->first_token);
    write_histogram(page, "vllm:request_time_per_output_token_seconds",
                    "A request's mean time for each token after the first.", &metrics->per_token);
    write_histogram(page, "vllm:e2e_request_latency_seconds", "From arrival to the last token.",
                    &metrics->whole_request);
}

static void write_transfers(struct page *page, const struct metrics *metrics) {
    begin_metric(page, "deltad_transfer_bytes_total", "counter", "State moved between workers.");
    for (size_t i = 0; i < metrics->transport_count; i++) {
        write_sample(page, "", (const char *[]){"transport", metrics->transports[i].name, NULL},
                     (double)metrics->transports[i].bytes);
    }
    write_histogram(page, "deltad_transfer_seconds", "From the pin to the checked digest.",
                    &metrics->transfer);
    write_counter(page, "deltad_transfer_failures_total", "Transfers that were discarded.",
                  metrics->transfer_failures);
    write_counter(page, "deltad_digest_failures_total", "Those of them whose digest differed.",
                  metrics->digest_failures);
}

void service_write_metrics(const struct service *service, struct text_buffer *text) {
    struct page page = {.text = text, .model = service->options.model_name};
    write_load(&page, service);
    write_fleet(&page, service->cluster);
    write_experts(&page, service->cluster);
    write_requests(&page, &service->metrics);
    write_transfers(&page, &service->metrics);
}
