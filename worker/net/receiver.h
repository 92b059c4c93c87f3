// Runs pulls: a link for each source, a window of reads on each link that its pulls share in turn,
// and our own deadline, since UCX says nothing of a frozen peer. Progress thread only.
#pragma once

#include "worker/net/read.h"

struct source;

struct receiver {
    struct fabric *fabric;
    LIST_HEAD(source_list, source) sources;
    struct inbound chunks[INBOUND_CHUNKS];
};

void receiver_init(struct receiver *receiver, struct fabric *fabric);

// Takes the pull over.
void receiver_add(struct receiver *receiver, struct pull *pull);
void receiver_cancel(struct receiver *receiver, uint64_t pull_id);

// Fails every link, so that receiver_advance ends all pulls.
void receiver_fail(struct receiver *receiver, const struct error *cause);

// Does all that can be done without waiting. Returns whether any read started or ended.
bool receiver_advance(struct receiver *receiver);

// Whether it must be advanced again even if UCX has no event.
bool receiver_is_busy(const struct receiver *receiver);
