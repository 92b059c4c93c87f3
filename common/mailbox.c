#include "common/mailbox.h"

#include <errno.h>
#include <event2/event.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/alloc.h"
#include "common/log.h"

struct letter {
    void (*run)(void *argument);
    void *argument;
};

struct mailbox {
    pthread_mutex_t lock;
    struct letter *letters;
    size_t count;
    size_t capacity;
    int bell; // Rung when the first letter arrives in an empty box.
    struct event *ringing;
};

void mailbox_flush(struct mailbox *mailbox) {
    eventfd_t rings;
    eventfd_read(mailbox->bell, &rings);
    pthread_mutex_lock(&mailbox->lock);
    struct letter *letters = mailbox->letters;
    size_t count = mailbox->count;
    mailbox->letters = NULL;
    mailbox->count = 0;
    mailbox->capacity = 0;
    pthread_mutex_unlock(&mailbox->lock);
    for (size_t i = 0; i < count; i++) {
        letters[i].run(letters[i].argument);
    }
    free(letters);
}

static void on_bell(evutil_socket_t bell, short what, void *mailbox) {
    (void)bell;
    (void)what;
    mailbox_flush(mailbox);
}

struct mailbox *mailbox_create(struct event_base *base) {
    struct mailbox *mailbox = alloc_array(1, sizeof *mailbox);
    pthread_mutex_init(&mailbox->lock, NULL);
    mailbox->bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (mailbox->bell < 0) {
        log_error("cannot open an eventfd: %s", strerror(errno));
        abort();
    }
    mailbox->ringing = event_new(base, mailbox->bell, EV_READ | EV_PERSIST, on_bell, mailbox);
    event_add(mailbox->ringing, NULL);
    return mailbox;
}

void mailbox_post(struct mailbox *mailbox, void (*run)(void *argument), void *argument) {
    pthread_mutex_lock(&mailbox->lock);
    mailbox->letters = alloc_reserve(mailbox->letters, &mailbox->capacity, mailbox->count + 1,
                                     sizeof *mailbox->letters);
    mailbox->letters[mailbox->count++] = (struct letter){run, argument};
    bool first = mailbox->count == 1;
    pthread_mutex_unlock(&mailbox->lock);
    if (first) {
        eventfd_write(mailbox->bell, 1);
    }
}

void mailbox_destroy(struct mailbox *mailbox) {
    while (mailbox->count > 0) {
        mailbox_flush(mailbox);
    }
    event_free(mailbox->ringing);
    close(mailbox->bell);
    pthread_mutex_destroy(&mailbox->lock);
    free(mailbox);
}
