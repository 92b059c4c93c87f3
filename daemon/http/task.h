// A request with a JSON body, which is parsed off the loop so that a large one delays nobody.
#pragma once

#include "daemon/http/fields.h"
#include "daemon/http/server.h"

// What a route is given.
struct visit {
    struct service *service;
    struct exchange *exchange;
    struct tenant tenant;
    const char *name; // What the route's "*" stood for.
};

struct task {
    const struct tokenizer *tokenizer;
    struct fields fields;
    void *state;              // Zeroed, and freed with the task.
    struct text_buffer reply; // For the task's own use; released with it.
};

struct task_kind {
    size_t state_bytes;
    void (*parse)(struct task *task); // On any thread. Fails through task->fields.
    // On the loop, if the body was good, its `model` is ours and the client still waits. The task
    // ends with this call.
    void (*serve)(struct task *task, const struct visit *visit);
};

void task_start(const struct task_kind *kind, const struct visit *visit);
