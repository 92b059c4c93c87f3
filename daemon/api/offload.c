#include "daemon/api/offload.h"

#include <sched.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "common/alloc.h"
#include "common/arith.h"
#include "common/thread.h"

enum {
    INLINE_BYTES = 4096,     // Cheaper to do than to hand over.
    SHORT_BYTES = 256 << 10, // One thread takes only these, so that they never wait for long ones.
    LEAST_THREADS = 2,
    MOST_THREADS = 8,
    WAITING_BYTES = 512 << 20,
};

struct task {
    STAILQ_ENTRY(task) link;
    size_t input_bytes;
    void (*work)(void *argument);
    void (*done)(void *argument);
    void *argument;
};

STAILQ_HEAD(tasks, task);

struct offload {
    struct mailbox *mailbox;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct tasks short_tasks;
    struct tasks long_tasks;
    size_t waiting_bytes;
    int long_running;
    bool stopping;
    pthread_t threads[MOST_THREADS];
    int thread_count;
};

static struct task *take(struct offload *offload) {
    bool may_run_long = offload->long_running < offload->thread_count - 1;
    struct tasks *tasks = may_run_long && !STAILQ_EMPTY(&offload->long_tasks)
                              ? &offload->long_tasks
                              : &offload->short_tasks;
    struct task *task = STAILQ_FIRST(tasks);
    if (task != NULL) {
        STAILQ_REMOVE_HEAD(tasks, link);
        offload->long_running += task->input_bytes > SHORT_BYTES;
    }
    return task;
}

static void *run(void *argument) {
    struct offload *offload = argument;
    pthread_mutex_lock(&offload->lock);
    for (;;) {
        struct task *task = take(offload);
        if (task == NULL && offload->stopping) {
            break;
        }
        if (task == NULL) {
            pthread_cond_wait(&offload->changed, &offload->lock);
            continue;
        }
        pthread_mutex_unlock(&offload->lock);
        task->work(task->argument);
        mailbox_post(offload->mailbox, task->done, task->argument);
        pthread_mutex_lock(&offload->lock);
        offload->long_running -= task->input_bytes > SHORT_BYTES;
        offload->waiting_bytes -= task->input_bytes;
        free(task);
    }
    pthread_mutex_unlock(&offload->lock);
    return NULL;
}

struct offload *offload_create(struct mailbox *mailbox) {
    struct offload *offload = alloc_array(1, sizeof *offload);
    offload->mailbox = mailbox;
    pthread_mutex_init(&offload->lock, NULL);
    pthread_cond_init(&offload->changed, NULL);
    STAILQ_INIT(&offload->short_tasks);
    STAILQ_INIT(&offload->long_tasks);
    cpu_set_t cores = {0};
    sched_getaffinity(0, sizeof cores, &cores);
    offload->thread_count = MAX(LEAST_THREADS, MIN(CPU_COUNT(&cores), MOST_THREADS));
    for (int i = 0; i < offload->thread_count; i++) {
        offload->threads[i] = thread_start("tokenizer", run, offload);
    }
    return offload;
}

enum status offload_submit(struct offload *offload, size_t input_bytes,
                           void (*work)(void *argument), void (*done)(void *argument),
                           void *argument, struct error *error) {
    if (input_bytes <= INLINE_BYTES) {
        work(argument);
        mailbox_post(offload->mailbox, done, argument);
        return STATUS_OK;
    }
    pthread_mutex_lock(&offload->lock);
    bool full = offload->waiting_bytes + input_bytes > WAITING_BYTES;
    if (!full) {
        struct task *task = alloc_array(1, sizeof *task);
        *task = (struct task){
            .input_bytes = input_bytes, .work = work, .done = done, .argument = argument};
        struct tasks *tasks =
            input_bytes > SHORT_BYTES ? &offload->long_tasks : &offload->short_tasks;
        STAILQ_INSERT_TAIL(tasks, task, link);
        offload->waiting_bytes += input_bytes;
        pthread_cond_signal(&offload->changed);
    }
    pthread_mutex_unlock(&offload->lock);
    if (full) {
        return error_set(error, STATUS_RESOURCE_EXHAUSTED,
                         "%d MiB of input wait to be tokenized already; retry later",
                         WAITING_BYTES >> 20);
    }
    return STATUS_OK;
}

void offload_destroy(struct offload *offload) {
    pthread_mutex_lock(&offload->lock);
    offload->stopping = true;
    pthread_cond_broadcast(&offload->changed);
    pthread_mutex_unlock(&offload->lock);
    for (int i = 0; i < offload->thread_count; i++) {
        pthread_join(offload->threads[i], NULL);
    }
    pthread_cond_destroy(&offload->changed);
    pthread_mutex_destroy(&offload->lock);
    free(offload);
}
