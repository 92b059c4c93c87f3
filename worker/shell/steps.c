// Runs the scheduler's plans on the executor's thread.
#include <stdlib.h>

#include "common/alloc.h"
#include "common/clock.h"
#include "worker/shell/shell.h"

struct flight {
    struct shell *shell;
    struct plan *plan;
    int64_t launched_ns;
    int64_t duration_ns;
    const struct sample_result *results;
};

struct steps {
    struct courier *courier;
    struct flight flights[EXECUTOR_DEPTH];
    uint64_t sent;
    uint64_t awaited;
    uint64_t delivered;
    int64_t finished_ns; // The courier's own.
};

static void launch(void *job) {
    struct flight *flight = job;
    flight->launched_ns = clock_now_ns();
    executor_launch(flight->shell->engine.executor, flight->plan);
    plan_free(flight->plan);
}

// The results need no copy: their memory is next used by a step that is planned from them.
static void finish(void *job) {
    struct flight *flight = job;
    struct steps *steps = flight->shell->steps;
    struct step_output output;
    struct error error;
    if (executor_finish(flight->shell->engine.executor, &output, &error) != STATUS_OK) {
        shell_die(&error);
    }
    int64_t now_ns = clock_now_ns();
    flight->results = output.results;
    flight->duration_ns = now_ns - MAX(flight->launched_ns, steps->finished_ns);
    steps->finished_ns = now_ns;
}

static void deliver(void *job) {
    struct flight *flight = job;
    struct shell *shell = flight->shell;
    shell->steps->delivered++;
    scheduler_step_done(shell->scheduler, flight->results, flight->duration_ns, clock_now_ns());
    shell_wake(shell);
}

static void await_oldest(struct steps *steps) {
    courier_send(steps->courier, finish, deliver,
                 &steps->flights[steps->awaited++ % EXECUTOR_DEPTH]);
}

void steps_open(struct shell *shell) {
    shell->steps = alloc_array(1, sizeof *shell->steps);
    shell->steps->courier = courier_start("executor", shell->mailbox);
}

void steps_send(struct shell *shell, struct plan *plan) {
    struct steps *steps = shell->steps;
    struct flight *flight = &steps->flights[steps->sent++ % EXECUTOR_DEPTH];
    *flight = (struct flight){.shell = shell, .plan = plan};
    courier_send(steps->courier, launch, NULL, flight);
    if (shell->engine.device->kind == DEVICE_CPU) {
        await_oldest(steps); // The launch does the work, so the next would hold these tokens up.
    }
}

void steps_await(struct shell *shell) {
    struct steps *steps = shell->steps;
    if (steps->awaited == steps->delivered && steps->awaited < steps->sent) {
        await_oldest(steps);
    }
}

void steps_stop(struct shell *shell) {
    courier_stop(shell->steps->courier);
}
