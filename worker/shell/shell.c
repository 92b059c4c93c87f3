// Starts the worker's parts, runs the event loop, and stops them again.
#include "worker/shell/shell.h"

#include <event2/event.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/alloc.h"
#include "common/clock.h"
#include "common/log.h"

enum {
    HEARTBEAT_MS = 500,
    SIGNAL_COUNT = 2,
};

void shell_wake(struct shell *shell) {
    event_active(shell->wake, EV_TIMEOUT, 0);
}

_Noreturn void shell_die(const struct error *error) {
    log_error("%s", error->message);
    _exit(EXIT_FAILURE);
}

static void act(void *context, const struct action *action) {
    struct shell *shell = context;
    if (shell->stopping) {
        return;
    }
    switch (action->kind) {
    case ACTION_LAUNCH:
        if (shell->engine.stage_count > 1) {
            pipeline_launch(shell, action->plan);
        } else {
            lockstep_submit(shell->lockstep, action->plan);
        }
        break;
    case ACTION_DIGEST:
    case ACTION_COPY:
        tasks_start(shell, action, NULL);
        break;
    case ACTION_SAVE:
    case ACTION_READ:
        store_act(shell, action);
        break;
    case ACTION_OFFER:
    case ACTION_VOUCH:
    case ACTION_REFUSE:
        lending_act(shell, action);
        break;
    default:
        peers_act(shell, action);
        break;
    }
}

static void meet(void *context, const char *address) {
    peers_meet(context, address);
}

static void on_wake(evutil_socket_t unused, short what, void *context) {
    (void)unused;
    (void)what;
    struct shell *shell = context;
    int64_t now_ns = clock_now_ns();
    if (lockstep_draining(shell->lockstep) && !agent_draining(shell->agent)) {
        agent_drain(shell->agent);
    }
    int64_t next_ns = agent_advance(shell->agent, now_ns);
    steps_advance(shell);
    if (shell->health != NULL) {
        health_update(shell->health, !agent_draining(shell->agent),
                      now_ns - scheduler_load(shell->scheduler, now_ns).step_age_ns);
    }
    if (agent_draining(shell->agent)) {
        if (shell->leave_ns == 0) {
            log_info("draining, for at most %g s", shell->options->grace_seconds);
            shell->leave_ns = now_ns + (int64_t)(shell->options->grace_seconds * NS_PER_S);
        }
        shell->group_drained = lockstep_drain(shell->lockstep, agent_drained(shell->agent, now_ns));
        if (shell->group_drained || now_ns >= shell->leave_ns) {
            event_base_loopbreak(shell->base);
        }
        next_ns = MIN(next_ns, shell->leave_ns);
    }
    int64_t wait_us = CEIL_DIV(MAX(next_ns - now_ns, 0), NS_PER_US);
    int64_t us_per_s = NS_PER_S / NS_PER_US;
    evtimer_add(shell->wake, (&(struct timeval){wait_us / us_per_s, wait_us % us_per_s}));
}

static void on_signal(evutil_socket_t number, short what, void *context) {
    (void)number;
    (void)what;
    struct shell *shell = context;
    if (shell->signalled) {
        event_base_loopbreak(shell->base);
    }
    shell->signalled = true;
    agent_drain(shell->agent);
    shell_wake(shell);
}

static void open_agent(struct shell *shell) {
    struct engine *engine = &shell->engine;
    struct agent_config config = {
        .scheduler = engine->plan,
        .hello = DELTAD__WORKER__HELLO__INIT,
        .handlers = {act, sessions_send, meet, shell->store == NULL ? NULL : store_command},
        .context = shell,
    };
    Deltad__Worker__Hello *hello = &config.hello;
    arc4random_buf(&hello->instance, sizeof hello->instance);
    hello->role = shell->options->role;
    hello->group = shell->group_id;
    hello->in_pipeline = engine->stage_count > 1;
    hello->follows = engine->follows;
    hello->pid = getpid();
    hello->device = engine->device->name;
    hello->fingerprint = (ProtobufCBinaryData){sizeof engine->layout.fingerprint,
                                               (uint8_t *)&engine->layout.fingerprint};
    hello->synthetic_weights = shell->options->synthetic_weights;
    hello->vocab = engine->config.vocab;
    hello->slot_bytes = engine->whole_layout.slot_bytes;
    hello->page_bytes = engine->whole_layout.page_bytes;
    hello->heartbeat_ms = HEARTBEAT_MS;
    const struct net_report *report = net_report(shell->net);
    for (int32_t i = 0; i < report->count; i++) {
        deltad__worker__finding__init(&shell->findings[i]);
        shell->findings[i].is_problem = report->findings[i].is_problem;
        shell->findings[i].message = (char *)report->findings[i].text;
        shell->finding_list[i] = &shell->findings[i];
    }
    hello->findings = shell->finding_list;
    hello->n_findings = report->count;
    shell->agent = agent_create(&config);
    shell->scheduler = agent_scheduler(shell->agent);
}

static enum status open_net(struct shell *shell, struct error *error) {
    const struct arena *arena = &shell->engine.arenas[TIER_DEVICE];
    struct net_config config = shell->engine.net;
    config.pools[config.pool_count++] = (struct net_pool){arena->memory, arena->bytes};
    config.on_renewed = holdings_renew;
    config.context = shell;
    return net_open(&config, &shell->net, error);
}

// What can be refused quickly comes before the weights. Calls wait until the loop runs.
static enum status open_parts(struct shell *shell, struct error *error) {
    const struct worker_options *options = shell->options;
    struct rpc_server_options listening = {.address = options->listen, .tls = options->tls};
    if (rpc_server_create(shell->rpc, &listening, &shell->server, error) != STATUS_OK ||
        (options->health != NULL &&
         health_open(options->health, &shell->health, error) != STATUS_OK) ||
        (options->state_dir != NULL && store_open(shell, error) != STATUS_OK) ||
        engine_configure(&shell->engine, options, error) != STATUS_OK ||
        ranks_open(shell, error) != STATUS_OK ||
        engine_open(&shell->engine, options, shell->group, error) != STATUS_OK ||
        mover_open(shell, error) != STATUS_OK || open_net(shell, error) != STATUS_OK) {
        return error->status;
    }
    holdings_open(shell);
    steps_open(shell);
    open_agent(shell);
    sessions_open(shell);
    return STATUS_OK;
}

static void serve(struct shell *shell, struct event *const signals[SIGNAL_COUNT]) {
    for (size_t i = 0; i < SIGNAL_COUNT; i++) {
        event_add(signals[i], NULL);
    }
    log_info("ready: %s worker on %s", worker_roles[shell->options->role],
             rpc_server_address(shell->server));
    shell_wake(shell);
    event_base_dispatch(shell->base);
    struct scheduler_load load = scheduler_load(shell->scheduler, clock_now_ns());
    int32_t sequences = load.running + load.waiting + load.held;
    if (sequences + load.kept > 0) {
        log_warning("leaving with %d sequences and %d kept contexts", sequences, load.kept);
    }
    if (!scheduler_audit(shell->scheduler)) {
        log_error("the pools' counts are wrong; please report this");
        abort();
    }
    // Only a second signal stops it at once. A rank that drained with its group may yet get its
    // first, and dying of that would fail the others.
    for (size_t i = 0; i < SIGNAL_COUNT && shell->signalled; i++) {
        event_del(signals[i]);
    }
}

// Threads stop first, and then their last completions are heard.
static void close_parts(struct shell *shell, const struct error *cause) {
    shell->stopping = true;
    sessions_finish(shell);
    peers_disconnect(shell);
    rpc_destroy(shell->rpc);
    if (shell->net != NULL) {
        net_close(shell->net);
    }
    if (shell->steps != NULL) {
        steps_stop(shell);
    }
    if (shell->mover != NULL) {
        mover_close(shell);
    }
    if (shell->store != NULL) {
        store_stop(shell);
    }
    // After the saves, which a broken link would cut short. Before the engine closes, as
    // ncclCommAbort may wait until other ranks abort too.
    ranks_leave(shell, cause);
    mailbox_destroy(shell->mailbox);
    if (shell->agent != NULL) {
        agent_destroy(shell->agent);
    }
    if (shell->lockstep != NULL) {
        lockstep_destroy(shell->lockstep);
    }
    free(shell->steps);
    free(shell->store);
    peers_close(shell);
    tasks_close(shell);
    holdings_close(shell);
    id_map_release(&shell->sessions);
    id_map_release(&shell->loans);
    engine_close(&shell->engine);
    ranks_close(shell);
    if (shell->health != NULL) {
        health_close(shell->health);
    }
}

enum status shell_run(const struct worker_options *options, struct error *error) {
    ranks_prepare_environment(options);
    struct shell *shell = alloc_array(1, sizeof *shell);
    shell->options = options;
    shell->base = event_base_new();
    shell->wake = evtimer_new(shell->base, on_wake, shell);
    shell->mailbox = mailbox_create(shell->base);
    shell->rpc = rpc_create(shell->base);
    peers_open(shell);
    struct event *signals[SIGNAL_COUNT] = {
        evsignal_new(shell->base, SIGTERM, on_signal, shell),
        evsignal_new(shell->base, SIGINT, on_signal, shell),
    };
    enum status status = open_parts(shell, error);
    if (status == STATUS_OK) {
        serve(shell, signals);
    }
    close_parts(shell, status == STATUS_OK ? NULL : error);
    for (size_t i = 0; i < SIGNAL_COUNT; i++) {
        event_free(signals[i]);
    }
    event_free(shell->wake);
    event_base_free(shell->base);
    free(shell);
    return status;
}
