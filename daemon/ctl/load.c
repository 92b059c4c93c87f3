#include "daemon/ctl/load.h"

#include <event2/event.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/alloc.h"
#include "common/clock.h"
#include "daemon/ctl/stream.h"
#include "daemon/ctl/units.h"

#define ORDINARY_SHARE 0.7 // Control tokens are at the top of a vocabulary.

struct run {
    struct client *client;
    const struct load *load;
    struct load_result *result;
    struct event *timer;
    uint32_t *prompt;
    int64_t started;
    int64_t open;
    int64_t next_arrival_ns;
};

struct attempt {
    struct run *run;
    int64_t arrived_ns;
    int64_t first_ns;
    int64_t latest_ns;
    int64_t tokens;
    Deltad__V1__GenerateResponse *last;
};

static void start_those_due(struct run *run);

enum status load_get_model(struct client *client, Deltad__V1__ModelInfo **model,
                           struct error *error) {
    Deltad__V1__GetModelInfoRequest request = DELTAD__V1__GET_MODEL_INFO_REQUEST__INIT;
    ProtobufCMessage *reply = NULL;
    enum status status = client_call(client, "Inference/GetModelInfo", &request.base,
                                     &deltad__v1__model_info__descriptor, &reply, error);
    *model = (Deltad__V1__ModelInfo *)reply;
    return status;
}

void load_seed(unsigned short random_state[3], uint64_t seed) {
    uint64_t mixed = (seed + 1) * UINT64_C(0x9e3779b97f4a7c15);
    for (int i = 0; i < 3; i++) {
        random_state[i] = (unsigned short)(mixed >> (16 * (i + 1)));
    }
}

static void note(struct run *run, enum measure measure, double seconds) {
    samples_add(&run->result->milliseconds[measure], seconds * MS_PER_S);
}

static double seconds_between(int64_t from_ns, int64_t to_ns) {
    return (double)(to_ns - from_ns) / NS_PER_S;
}

static void on_message(void *context, const ProtobufCMessage *message) {
    struct attempt *attempt = context;
    const Deltad__V1__GenerateResponse *reply = (const Deltad__V1__GenerateResponse *)message;
    int64_t now_ns = clock_now_ns();
    if (reply->n_token_ids > 0) {
        if (attempt->tokens == 0) {
            attempt->first_ns = now_ns;
        } else {
            note(attempt->run, MEASURE_BETWEEN_TOKENS, seconds_between(attempt->latest_ns, now_ns));
        }
        attempt->latest_ns = now_ns;
        attempt->tokens += (int64_t)reply->n_token_ids;
    }
    if (reply->usage != NULL && reply->timings != NULL && attempt->last == NULL) {
        attempt->last = (Deltad__V1__GenerateResponse *)client_keep(message);
    }
}

static void record(const struct attempt *attempt) {
    struct run *run = attempt->run;
    struct load_result *result = run->result;
    const Deltad__V1__Timings *timings = attempt->last->timings;
    result->completed++;
    result->cached_tokens += attempt->last->usage->cached_tokens;
    note(run, MEASURE_FIRST_TOKEN, seconds_between(attempt->arrived_ns, attempt->first_ns));
    note(run, MEASURE_REQUEST, seconds_between(attempt->arrived_ns, attempt->latest_ns));
    note(run, MEASURE_QUEUE, timings->queue_seconds);
    note(run, MEASURE_PREFILL, timings->prefill_seconds);
    if (attempt->tokens > 1) {
        note(run, MEASURE_PER_TOKEN,
             seconds_between(attempt->first_ns, attempt->latest_ns) /
                 (double)(attempt->tokens - 1));
    }
    if (timings->transfer_bytes > 0) {
        note(run, MEASURE_TRANSFER, timings->transfer_seconds);
        result->transfer_bytes += (int64_t)timings->transfer_bytes;
        snprintf(result->transport, sizeof(result->transport), "%s", timings->transport);
    }
}

static enum status check(const struct attempt *attempt, const struct error *result,
                         struct error *error) {
    const struct load *load = attempt->run->load;
    if (result->status != STATUS_OK) {
        client_explain(attempt->run->client, result, error);
        return result->status;
    }
    if (attempt->last == NULL || attempt->tokens != load->output_tokens ||
        attempt->last->usage->prompt_tokens != load->prompt_tokens) {
        return error_set(error, STATUS_DATA_LOSS,
                         "an answer had %jd tokens of %jd, or the wrong usage",
                         (intmax_t)attempt->tokens, (intmax_t)load->output_tokens);
    }
    return STATUS_OK;
}

static void on_close(void *context, const struct error *result) {
    struct attempt *attempt = context;
    struct run *run = attempt->run;
    struct error error;
    if (check(attempt, result, &error) == STATUS_OK) {
        record(attempt);
    } else if (run->result->failed++ == 0) {
        run->result->first_failure = error;
    }
    client_release((ProtobufCMessage *)attempt->last);
    free(attempt);
    run->open--;
    start_those_due(run);
    if (run->open == 0 && run->started == run->load->requests) {
        client_wake(run->client);
    }
}

static void start_one(struct run *run) {
    static const struct rpc_handlers handlers = {.on_message = on_message, .on_close = on_close};
    const struct load *load = run->load;
    for (int64_t i = 0; i < load->prompt_tokens; i++) {
        run->prompt[i] =
            (uint32_t)(erand48(load->random_state) * ORDINARY_SHARE * load->vocab_size);
    }
    Deltad__V1__GenerateRequest request = DELTAD__V1__GENERATE_REQUEST__INIT;
    request.n_token_ids = (size_t)load->prompt_tokens;
    request.token_ids = run->prompt;
    request.has_max_tokens_case = DELTAD__V1__GENERATE_REQUEST__HAS_MAX_TOKENS_MAX_TOKENS;
    request.max_tokens = (uint32_t)load->output_tokens;
    request.has_temperature_case = DELTAD__V1__GENERATE_REQUEST__HAS_TEMPERATURE_TEMPERATURE;
    request.temperature = (float)load->temperature;
    request.ignore_eos = true;

    struct attempt *attempt = alloc_array(1, sizeof(*attempt));
    attempt->run = run;
    attempt->arrived_ns = load->rate > 0 ? run->next_arrival_ns : clock_now_ns();
    client_start(run->client, (struct rpc_call_options){
                                  .path = GENERATE_PATH,
                                  .request = &request.base,
                                  .reply = &deltad__v1__generate_response__descriptor,
                                  .handlers = &handlers,
                                  .context = attempt,
                              });
    run->started++;
    run->open++;
    if (load->rate > 0) {
        double gap_s = -log(1 - erand48(load->random_state)) / load->rate;
        run->next_arrival_ns += (int64_t)(gap_s * NS_PER_S);
    }
}

static void start_those_due(struct run *run) {
    while (run->started < run->load->requests && run->open < run->load->concurrency) {
        int64_t wait_ns = run->next_arrival_ns - clock_now_ns();
        if (wait_ns > 0) {
            struct timeval wait = {wait_ns / NS_PER_S, wait_ns % NS_PER_S / NS_PER_US};
            evtimer_add(run->timer, &wait);
            return;
        }
        start_one(run);
    }
}

static void on_timer(evutil_socket_t socket, short what, void *run) {
    (void)socket;
    (void)what;
    start_those_due(run);
}

void load_run(struct client *client, const struct load *load, struct load_result *result) {
    *result = (struct load_result){0};
    int64_t start_ns = clock_now_ns();
    struct run run = {
        .client = client,
        .load = load,
        .result = result,
        .prompt = alloc_array((size_t)load->prompt_tokens, sizeof(uint32_t)),
        .next_arrival_ns = start_ns,
    };
    run.timer = evtimer_new(client->base, on_timer, &run);
    start_those_due(&run);
    if (run.open > 0) {
        client_wait(client);
    }
    result->seconds = seconds_between(start_ns, clock_now_ns());
    event_free(run.timer);
    free(run.prompt);
}

void load_release(struct load_result *result) {
    for (int i = 0; i < MEASURE_COUNT; i++) {
        samples_release(&result->milliseconds[i]);
    }
}
