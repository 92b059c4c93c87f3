#include "worker/shell/courier.h"

#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "common/alloc.h"
#include "common/log.h"

struct errand {
    STAILQ_ENTRY(errand) link;
    void (*work)(void *job);
    void (*done)(void *job);
    void *job;
};

struct courier {
    struct mailbox *mailbox;
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    STAILQ_HEAD(, errand) errands;
    bool stopping;
};

static struct errand *next_errand(struct courier *courier) {
    pthread_mutex_lock(&courier->lock);
    while (STAILQ_EMPTY(&courier->errands) && !courier->stopping) {
        pthread_cond_wait(&courier->changed, &courier->lock);
    }
    struct errand *errand = STAILQ_FIRST(&courier->errands);
    if (errand != NULL) {
        STAILQ_REMOVE_HEAD(&courier->errands, link);
    }
    pthread_mutex_unlock(&courier->lock);
    return errand;
}

static void *serve(void *argument) {
    struct courier *courier = argument;
    struct errand *errand = NULL;
    while ((errand = next_errand(courier)) != NULL) {
        errand->work(errand->job);
        if (errand->done != NULL) {
            mailbox_post(courier->mailbox, errand->done, errand->job);
        }
        free(errand);
    }
    return NULL;
}

struct courier *courier_start(const char *name, struct mailbox *mailbox) {
    struct courier *courier = alloc_array(1, sizeof *courier);
    courier->mailbox = mailbox;
    pthread_mutex_init(&courier->lock, NULL);
    pthread_cond_init(&courier->changed, NULL);
    STAILQ_INIT(&courier->errands);
    int failure = pthread_create(&courier->thread, NULL, serve, courier);
    if (failure != 0) {
        log_error("cannot start a thread: %s", strerror(failure));
        abort();
    }
    pthread_setname_np(courier->thread, name);
    return courier;
}

void courier_send(struct courier *courier, void (*work)(void *job), void (*done)(void *job),
                  void *job) {
    struct errand *errand = alloc_array(1, sizeof *errand);
    *errand = (struct errand){.work = work, .done = done, .job = job};
    pthread_mutex_lock(&courier->lock);
    STAILQ_INSERT_TAIL(&courier->errands, errand, link);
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
