#include "kernels/cpu/queue.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>

#include "common/alloc.h"
#include "common/arith.h"

struct loop {
    void (*task)(const void *context, size_t i);
    const void *context;
    size_t count;
    atomic_size_t next;
};

struct queue {
    pthread_mutex_t lock;
    pthread_cond_t posted;
    pthread_cond_t left;
    struct loop *loop; // NULL once its last task has been taken.
    size_t inside;     // Threads that are working on the loop.
    bool closing;

    size_t max_threads;
    size_t thread_count;
    pthread_t *threads;
};

static void run_tasks(struct loop *loop) {
    for (size_t i = loop->next++; i < loop->count; i = loop->next++) {
        loop->task(loop->context, i);
    }
}

static void *help(void *argument) {
    struct queue *queue = argument;
    pthread_mutex_lock(&queue->lock);
    while (!queue->closing) {
        struct loop *loop = queue->loop;
        if (loop == NULL) {
            pthread_cond_wait(&queue->posted, &queue->lock);
            continue;
        }
        queue->inside++;
        pthread_mutex_unlock(&queue->lock);
        run_tasks(loop);
        pthread_mutex_lock(&queue->lock);
        queue->loop = NULL;
        queue->inside--;
        pthread_cond_signal(&queue->left);
    }
    pthread_mutex_unlock(&queue->lock);
    return NULL;
}

struct queue *cpu_queue_open(void) {
    struct queue *queue = alloc_array(1, sizeof *queue);
    pthread_mutex_init(&queue->lock, NULL);
    pthread_cond_init(&queue->posted, NULL);
    pthread_cond_init(&queue->left, NULL);
    cpu_set_t cores;
    if (sched_getaffinity(0, sizeof cores, &cores) == 0) {
        queue->max_threads = CPU_COUNT(&cores) - 1; // The caller works too.
    }
    queue->threads = alloc_array(queue->max_threads, sizeof *queue->threads);
    return queue;
}

void cpu_queue_close(struct queue *queue) {
    if (queue == NULL) {
        return;
    }
    pthread_mutex_lock(&queue->lock);
    queue->closing = true;
    pthread_cond_broadcast(&queue->posted);
    pthread_mutex_unlock(&queue->lock);
    for (size_t i = 0; i < queue->thread_count; i++) {
        pthread_join(queue->threads[i], NULL);
    }
    pthread_cond_destroy(&queue->left);
    pthread_cond_destroy(&queue->posted);
    pthread_mutex_destroy(&queue->lock);
    free(queue->threads);
    free(queue);
}

// Threads start when first needed, so a queue that only copies has none.
static void start_threads(struct queue *queue, size_t wanted) {
    while (queue->thread_count < MIN(wanted, queue->max_threads)) {
        if (pthread_create(&queue->threads[queue->thread_count], NULL, help, queue) == 0) {
            queue->thread_count++;
        } else {
            queue->max_threads = queue->thread_count;
        }
    }
}

void cpu_parallel(struct queue *queue, size_t count, void (*task)(const void *context, size_t i),
                  const void *context) {
    struct loop loop = {.task = task, .context = context, .count = count};
    if (count <= 1) {
        run_tasks(&loop);
        return;
    }
    start_threads(queue, count - 1);
    pthread_mutex_lock(&queue->lock);
    queue->loop = &loop;
    pthread_mutex_unlock(&queue->lock);
    pthread_cond_broadcast(&queue->posted);

    run_tasks(&loop);

    pthread_mutex_lock(&queue->lock);
    queue->loop = NULL;
    while (queue->inside > 0) {
        pthread_cond_wait(&queue->left, &queue->lock);
    }
    pthread_mutex_unlock(&queue->lock);
}
