// What the files of a group share.
#pragma once

#include <pthread.h>
#include <sys/queue.h>

#include "common/clock.h"
#include "common/mailbox.h"
#include "proto/group.pb-c.h"
#include "worker/group/group.h"

#define GROUP_JOIN_PATH "/deltad.group.Group/Join"
#define GROUP_TICK_NS (250 * NS_PER_MS)
#define GROUP_LAST_WORDS (&(struct timeval){.tv_sec = 1}) // For the other end to hear a cause.
#define FRAME(KIND) DELTAD__GROUP__FRAME__KIND__##KIND

typedef Deltad__Group__Frame group_frame;

// One call: rank 0 has one for each other rank, and they have one to rank 0.
struct tie {
    struct group *group;
    struct rpc_call *call;
    int32_t rank; // At the other end; -1 until it has said.
    int64_t silent_ns;
};

struct contribution {
    STAILQ_ENTRY(contribution) link;
    size_t bytes;
    char data[];
};

enum group_phase {
    GROUP_FORMING,
    GROUP_FORMED,
    GROUP_OVER,
};

struct group {
    struct group_config config;
    pthread_t thread;
    struct event_base *base;
    struct mailbox *mailbox;

    // The group's thread alone touches these.
    struct rpc *rpc;
    struct rpc_channel *channel;
    struct tie *ties[LIMIT_GROUP_RANKS]; // At rank 0, the first is for a worker that does not fit.
    int64_t age_ns; // Counted in ticks, so that a pause of our own is held against nobody.
    bool heard_leader;
    int32_t farewells;
    bool ending;
    bool closing;       // This rank asked for the end.
    struct error cause; // Of the end; STATUS_OK after a farewell.

    pthread_mutex_t lock; // Guards the rest.
    pthread_cond_t changed;
    enum group_phase phase;
    STAILQ_HEAD(, contribution) gathered[LIMIT_GROUP_RANKS];
};

// ---- group.c ----

group_frame group_make_frame(const struct group *group, Deltad__Group__Frame__Kind kind,
                             const void *body, size_t bytes);
void group_note_formed(struct group *group);
// Takes a MESSAGE or a GATHER from another rank.
void group_deliver(struct group *group, const group_frame *frame);
// Tells `cause`, or with STATUS_OK that every rank has left.
void group_send_ending(const struct tie *tie, const struct error *cause);
struct error group_read_failure(const group_frame *frame);
// Stops the group's thread. The first cause stands.
void group_end(struct group *group, const struct error *cause);

// ---- leader.c and member.c: the two ends of the calls, on the group's thread ----

struct group_side {
    enum status (*open)(struct group *group, struct error *error);
    void (*tick)(struct group *group);
    void (*send)(struct group *group, const group_frame *frame); // This rank's own.
    void (*close)(struct group *group);                          // Tells the cause.
};

extern const struct group_side leader_side;
extern const struct group_side member_side;
