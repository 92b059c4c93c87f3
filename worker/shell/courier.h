// A thread that does blocking jobs in order, and hands each back to the event loop.
#pragma once

#include "common/mailbox.h"

struct courier;

// `name` shows in debuggers and in top.
struct courier *courier_start(const char *name, struct mailbox *mailbox);

// `work(job)` runs on the courier's thread, and then `done(job)`, unless NULL, on the loop's.
void courier_send(struct courier *courier, void (*work)(void *job), void (*done)(void *job),
                  void *job);

// Finishes the jobs sent so far. Their `done` is left in the mailbox.
void courier_stop(struct courier *courier);
