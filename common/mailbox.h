// Carries work from any thread to the thread that runs an event loop.
#pragma once

struct event_base;
struct mailbox;

struct mailbox *mailbox_create(struct event_base *base);

// From any thread, the loop's included. `run(argument)` is called later on the loop's thread, in
// the order of posting.
void mailbox_post(struct mailbox *mailbox, void (*run)(void *argument), void *argument);

// On the loop's thread, outside its callbacks: runs what has been posted so far.
void mailbox_flush(struct mailbox *mailbox);

// On the loop's thread, once no other thread posts. Runs what is left first.
void mailbox_destroy(struct mailbox *mailbox);
