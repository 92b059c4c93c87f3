#include "daemon/http/task.h"

#include <stdlib.h>

#include "common/alloc.h"
#include "common/log.h"

struct running_task {
    struct task task;
    const struct task_kind *kind;
    struct visit visit; // With no exchange once the client is gone.
    struct text_buffer body;
    struct text_span model;
};

static void release(struct running_task *running) {
    fields_release(&running->task.fields);
    text_release(&running->task.reply);
    text_release(&running->body);
    free((char *)running->visit.name);
    free(running->task.state);
    free(running);
}

static void forget_client(void *argument) {
    struct running_task *running = argument;
    running->visit.exchange = NULL;
}

static void parse(void *argument) {
    struct running_task *running = argument;
    struct fields *fields = &running->task.fields;
    fields_open(fields, running->body.bytes > 0 ? text_view(&running->body) : text_of("{}"));
    text_release(&running->body);
    fields_text(fields, "model", &running->model);
    if (fields_ok(fields)) {
        running->kind->parse(&running->task);
    }
}

// Gateways add fields of their own, so these are not refused. One of them may be a typing error.
static void warn_of_unread(const struct running_task *running) {
    const char *key;
    json_t *value;
    json_object_foreach(running->task.fields.unread, key, value) {
        if (!json_is_null(value)) {
            log_warning("request %s: ignoring the unknown field \"%.40s\"",
                        exchange_id(running->visit.exchange), key);
            return;
        }
    }
}

static void serve(void *argument) {
    struct running_task *running = argument;
    const struct visit *visit = &running->visit;
    struct error *error = &running->task.fields.error;
    if (visit->exchange) {
        if (error->status || service_check_model(visit->service, running->model, error)) {
            exchange_fail(visit->exchange, 0, error);
        } else {
            warn_of_unread(running);
            running->kind->serve(&running->task, visit);
        }
    }
    release(running);
}

void task_start(const struct task_kind *kind, const struct visit *visit) {
    struct running_task *running = alloc_array(1, sizeof *running);
    running->task.tokenizer = service_tokenizer(visit->service);
    running->task.state = alloc_array(1, kind->state_bytes);
    running->kind = kind;
    running->visit = *visit;
    running->visit.name = alloc_string(visit->name);
    running->body = exchange_take_body(visit->exchange);
    exchange_watch(visit->exchange, forget_client, running);
    struct error error;
    if (service_offload(visit->service, running->body.bytes, parse, serve, running, &error)) {
        exchange_fail(visit->exchange, 0, &error);
        release(running);
    }
}
