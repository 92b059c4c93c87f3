// The calls of net.h but net_check, and the progress thread that they hand their work to.
#include "worker/net/net.h"

#include <assert.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "common/alloc.h"
#include "common/arith.h"
#include "common/clock.h"
#include "common/log.h"
#include "common/thread.h"
#include "worker/net/receiver.h"
#include "worker/net/report.h"

#define DEFAULT_STALL_NS (10 * NS_PER_S)
#define SPIN_NS (200 * NS_PER_US) // After work, more is likely to follow.
#define LONGEST_NAP_NS (20 * NS_PER_MS)
#define LULL_NS (100 * NS_PER_MS)

// Only the first peer to write after we arm wakes us, and it may die before it does.
static const struct timespec LONGEST_SLEEP = {.tv_nsec = 500 * NS_PER_MS};

enum {
    PROMPT_RETRIES = 4 // A refusal to arm usually means that an event has just come.
};

struct command {
    STAILQ_ENTRY(command) order;
    enum {
        COMMAND_PULL,
        COMMAND_CANCEL,
        COMMAND_STOP,
    } kind;
    struct pull *pull;
    uint64_t pull_id;
};

STAILQ_HEAD(command_list, command);

struct net {
    struct fabric fabric;
    struct net_report report;
    pthread_t thread;

    pthread_mutex_t lock; // Also held to replace the fabric's worker and identity.
    struct command_list commands;

    // The progress thread's own.
    struct stage stage;
    struct receiver receiver;
    int event_fd;
    int64_t refusals;   // To arm, since the last sleep or work.
    int64_t blocked_ns; // Spent in naps after refusals, since the last sleep.
    bool stopping;
};

static void post(struct net *net, struct command command) {
    struct command *copy = alloc_copy(&command, 1, sizeof(command));
    pthread_mutex_lock(&net->lock);
    STAILQ_INSERT_TAIL(&net->commands, copy, order);
    ucp_worker_signal(net->fabric.worker);
    pthread_mutex_unlock(&net->lock);
}

static bool run_commands(struct net *net) {
    pthread_mutex_lock(&net->lock);
    struct command *command = STAILQ_FIRST(&net->commands);
    STAILQ_INIT(&net->commands);
    pthread_mutex_unlock(&net->lock);

    bool any = command != NULL;
    while (command != NULL) {
        switch (command->kind) {
        case COMMAND_PULL:
            receiver_add(&net->receiver, command->pull);
            break;
        case COMMAND_CANCEL:
            receiver_cancel(&net->receiver, command->pull_id);
            break;
        case COMMAND_STOP:
            net->stopping = true;
            break;
        }
        struct command *next = STAILQ_NEXT(command, order);
        free(command);
        command = next;
    }
    return any;
}

// With work open it naps, longer the longer nothing has happened: deadlines and retries have no
// event, and UCX refuses to arm while a frozen peer's queue is full.
static void wait_for_work(struct net *net, int64_t quiet_ns) {
    if (quiet_ns < SPIN_NS) {
        sched_yield();
        return;
    }
    struct timespec nap = {.tv_nsec = MIN(quiet_ns / 4, LONGEST_NAP_NS)};
    if (ucp_worker_arm(net->fabric.worker) != UCS_OK) {
        if (++net->refusals > PROMPT_RETRIES) {
            int64_t start_ns = clock_now_ns();
            nanosleep(&nap, NULL);
            net->blocked_ns += clock_now_ns() - start_ns;
        }
        return;
    }
    net->refusals = 0;
    net->blocked_ns = 0;
    struct pollfd event = {.fd = net->event_fd, .events = POLLIN};
    ppoll(&event, 1, receiver_is_busy(&net->receiver) ? &nap : &LONGEST_SLEEP, NULL);
}

static void adopt_worker(struct net *net) {
    ucs_status_t status = ucp_worker_get_efd(net->fabric.worker, &net->event_fd);
    assert(status == UCS_OK);
    stage_serve(&net->stage, &net->fabric);
    receiver_init(&net->receiver, &net->fabric);
}

static bool advance(struct net *net) {
    bool worked = ucp_worker_progress(net->fabric.worker) > 0;
    return receiver_advance(&net->receiver) || worked;
}

static void end_links(struct net *net, const struct error *cause) {
    receiver_fail(&net->receiver, cause);
    int64_t start_ns = clock_now_ns();
    while (receiver_is_busy(&net->receiver)) {
        if (!advance(net)) {
            wait_for_work(net, clock_now_ns() - start_ns);
        }
    }
}

// All peers on a host write into one queue of ours. One that dies between taking a place in it and
// filling that place blocks the rest for good, and the only sign is that UCX will not arm. A dead
// peer's full queue gives the same sign, and has the same cure. The wait spares a peer that only
// paused, and ends before a blocked pull is tried again; a lull spares the transfers that we can
// see moving, but is not awaited for ever.
static bool needs_renewal(const struct net *net, int64_t quiet_ns) {
    int64_t stall_ns = net->fabric.config.stall_ns;
    return net->blocked_ns > (quiet_ns > LULL_NS ? stall_ns / 2 : stall_ns);
}

static void renew(struct net *net) {
    struct error cause;
    error_set(&cause, STATUS_DEADLINE_EXCEEDED, "UCX's queue is blocked by a dead or frozen peer");
    log_warning("%s; taking a new address", cause.message);
    end_links(net, &cause);
    net->blocked_ns = 0;
    pthread_mutex_lock(&net->lock);
    ucs_status_t status = fabric_renew(&net->fabric);
    pthread_mutex_unlock(&net->lock);
    if (status != UCS_OK) {
        log_error("cannot restart UCX: %s", ucs_status_string(status));
        return;
    }
    adopt_worker(net);
    if (net->fabric.config.on_renewed != NULL) {
        net->fabric.config.on_renewed(net->fabric.config.context);
    }
}

static void *progress(void *argument) {
    struct net *net = argument;
    struct device *device = net->fabric.config.device;
    if (device->bind_thread != NULL) {
        device->bind_thread(device);
    }

    int64_t worked_ns = 0;
    while (!net->stopping) {
        bool commanded = run_commands(net);
        if (advance(net) || commanded) {
            worked_ns = clock_now_ns();
            net->refusals = 0;
        } else if (needs_renewal(net, clock_now_ns() - worked_ns)) {
            renew(net);
        } else {
            wait_for_work(net, clock_now_ns() - worked_ns);
        }
    }
    struct error cause;
    error_set(&cause, STATUS_CANCELLED, "the worker is stopping");
    end_links(net, &cause);
    return NULL;
}

enum status net_open(const struct net_config *config, struct net **out, struct error *error) {
    struct net *net = alloc_array(1, sizeof(*net));
    if (fabric_open(&net->fabric, config, error) != STATUS_OK) {
        fabric_close(&net->fabric);
        free(net);
        return error->status;
    }
    if (config->stall_ns == 0) {
        net->fabric.config.stall_ns = DEFAULT_STALL_NS;
    }
    report_fill(&net->report, &net->fabric);
    for (int32_t i = 0; i < net->report.count; i++) {
        const struct net_finding *finding = &net->report.findings[i];
        log_write(finding->is_problem ? LOG_WARNING : LOG_DEBUG, "%s", finding->text);
    }

    adopt_worker(net);
    STAILQ_INIT(&net->commands);
    pthread_mutex_init(&net->lock, NULL);
    net->thread = thread_start("net", progress, net);
    *out = net;
    return STATUS_OK;
}

void net_close(struct net *net) {
    post(net, (struct command){.kind = COMMAND_STOP});
    pthread_join(net->thread, NULL);
    pthread_mutex_destroy(&net->lock);
    fabric_close(&net->fabric);
    free(net);
}

const struct net_report *net_report(const struct net *net) {
    return &net->report;
}

uint8_t *net_offer(struct net *net, const struct net_range *ranges, size_t range_count,
                   size_t *offer_bytes) {
    pthread_mutex_lock(&net->lock);
    uint8_t *offer = offer_encode(&net->fabric.self, ranges, range_count, offer_bytes);
    pthread_mutex_unlock(&net->lock);
    return offer;
}

uint8_t *net_offer_for(const uint8_t *offer, size_t bytes, const struct net_range *ranges,
                       size_t range_count, size_t *offer_bytes) {
    struct offer parsed;
    struct error error;
    return offer_parse(offer, bytes, &parsed, &error) == STATUS_OK
               ? offer_encode(&parsed.source, ranges, range_count, offer_bytes)
               : NULL;
}

void net_prepare(struct net *net, const uint8_t *offer, size_t offer_bytes) {
    post(net, (struct command){.kind = COMMAND_PULL, .pull = pull_create(offer, offer_bytes)});
}

void net_pull(struct net *net, uint64_t pull_id, const uint8_t *offer, size_t offer_bytes,
              const struct net_piece *pieces, size_t piece_count, net_done_fn *done,
              void *context) {
    struct pull *pull = pull_create(offer, offer_bytes);
    pull->id = pull_id;
    pull->done = done;
    pull->context = context;
    if (pull->result.error.status == STATUS_OK) {
        offer_match(&pull->offer, &net->fabric.self, pieces, piece_count, &pull->segments,
                    &pull->segment_count, &pull->result.error);
    }
    post(net, (struct command){.kind = COMMAND_PULL, .pull = pull});
}

const char *net_transport_name(const char *text) {
    static const char *const names[] = {"cuda_ipc", "shm", "rdma", "tcp"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        if (strcmp(text, names[i]) == 0) {
            return names[i];
        }
    }
    return NULL;
}

void net_cancel(struct net *net, uint64_t pull_id) {
    post(net, (struct command){.kind = COMMAND_CANCEL, .pull_id = pull_id});
}
