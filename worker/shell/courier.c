#include "worker/shell/courier.h"

#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "common/alloc.h"
#include "common/thread.h"

struct trip {
    STAILQ_ENTRY(trip) link;
    void (*work)(void *job);
    void (*done)(void *job);
    void *job;
};

struct courier {
    struct mailbox *mailbox;
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    STAILQ_HEAD(, trip) trips;
    bool stopping;
};

static struct trip *next_trip(struct courier *courier) {
    pthread_mutex_lock(&courier->lock);
    while (STAILQ_EMPTY(&courier->trips) && !courier->stopping) {
        pthread_cond_wait(&courier->changed, &courier->lock);
    }
    struct trip *trip = STAILQ_FIRST(&courier->trips);
    if (trip != NULL) {
        STAILQ_REMOVE_HEAD(&courier->trips, link);
    }
    pthread_mutex_unlock(&courier->lock);
    return trip;
}

static void *serve(void *argument) {
    struct courier *courier = argument;
    struct trip *trip = NULL;
    while ((trip = next_trip(courier)) != NULL) {
        trip->work(trip->job);
        if (trip->done != NULL) {
            mailbox_post(courier->mailbox, trip->done, trip->job);
        }
        free(trip);
    }
    return NULL;
}

struct courier *courier_start(const char *name, struct mailbox *mailbox) {
    struct courier *courier = alloc_array(1, sizeof *courier);
    courier->mailbox = mailbox;
    pthread_mutex_init(&courier->lock, NULL);
    pthread_cond_init(&courier->changed, NULL);
    STAILQ_INIT(&courier->trips);
    courier->thread = thread_start(name, serve, courier);
    return courier;
}

void courier_send(struct courier *courier, void (*work)(void *job), void (*done)(void *job),
                  void *job) {
    struct trip *trip = alloc_array(1, sizeof *trip);
    *trip = (struct trip){.work = work, .done = done, .job = job};
    pthread_mutex_lock(&courier->lock);
    STAILQ_INSERT_TAIL(&courier->trips, trip, link);
    pthread_mutex_unlock(&courier->lock);
    pthread_cond_signal(&courier->changed);
}

void courier_stop(struct courier *courier) {
    pthread_mutex_lock(&courier->lock);
    courier->stopping = true;
    pthread_mutex_unlock(&courier->lock);
    pthread_cond_signal(&courier->changed);
    pthread_join(courier->thread, NULL);
    pthread_cond_destroy(&courier->changed);
    pthread_mutex_destroy(&courier->lock);
    free(courier);
}
