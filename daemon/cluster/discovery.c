#include "daemon/cluster/discovery.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdbool.h>
#include <stdlib.h>
#include <time.h>

#include "common/address.h"
#include "common/alloc.h"
#include "common/log.h"
#include "common/mailbox.h"
#include "common/thread.h"

enum {
    ROUND_S = 2
};

struct discovery {
    const char *const *targets;
    bool *failing; // For each target, so that its failure is logged once.
    size_t count;
    void (*found)(void *context, char *const *addresses, size_t count);
    void *context;
    struct mailbox *mailbox;
    pthread_t thread;
    sem_t stop;
    bool stopped;
};

struct round {
    struct discovery *discovery;
    char **addresses;
    size_t count;
    size_t capacity;
};

static void add(struct round *round, char *address) {
    round->addresses =
        alloc_reserve(round->addresses, &round->capacity, round->count + 1, sizeof(char *));
    round->addresses[round->count++] = address;
}

static void look_up(struct round *round, const char *target, bool *failing) {
    if (address_unix_path(target) != NULL) {
        add(round, alloc_string(target));
        return;
    }
    struct addrinfo *found;
    struct error error;
    bool failed_before = *failing;
    *failing = address_resolve(target, &found, &error) != STATUS_OK;
    if (*failing) {
        log_write(failed_before ? LOG_DEBUG : LOG_WARNING, "%s; trying on", error.message);
        return;
    }
    for (const struct addrinfo *each = found; each != NULL; each = each->ai_next) {
        add(round, address_format(each));
    }
    freeaddrinfo(found);
}

static void deliver(void *argument) {
    struct round *round = argument;
    struct discovery *discovery = round->discovery;
    if (!discovery->stopped) {
        discovery->found(discovery->context, round->addresses, round->count);
    }
    for (size_t i = 0; i < round->count; i++) {
        free(round->addresses[i]);
    }
    free(round->addresses);
    free(round);
}

static void *run(void *argument) {
    struct discovery *discovery = argument;
    struct timespec until;
    do {
        struct round *round = alloc_array(1, sizeof *round);
        round->discovery = discovery;
        for (size_t i = 0; i < discovery->count; i++) {
            look_up(round, discovery->targets[i], &discovery->failing[i]);
        }
        mailbox_post(discovery->mailbox, deliver, round);
        clock_gettime(CLOCK_REALTIME, &until);
        until.tv_sec += ROUND_S;
    } while (sem_timedwait(&discovery->stop, &until) != 0);
    return NULL;
}

struct discovery *
discovery_start(struct event_base *base, const char *const *targets, size_t count,
                void (*found)(void *context, char *const *addresses, size_t count), void *context) {
    struct discovery *discovery = alloc_array(1, sizeof *discovery);
    *discovery = (struct discovery){
        .targets = targets,
        .failing = alloc_array(count, sizeof(bool)),
        .count = count,
        .found = found,
        .context = context,
        .mailbox = mailbox_create(base),
    };
    sem_init(&discovery->stop, 0, 0);
    discovery->thread = thread_start("discovery", run, discovery);
    return discovery;
}

void discovery_stop(struct discovery *discovery) {
    discovery->stopped = true;
    sem_post(&discovery->stop);
    pthread_join(discovery->thread, NULL);
    mailbox_destroy(discovery->mailbox);
    sem_destroy(&discovery->stop);
    free(discovery->failing);
    free(discovery);
}
