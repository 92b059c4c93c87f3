// The workers and drain commands.
#include "daemon/ctl/workers.h"

#include <string.h>

#include "common/arith.h"
#include "daemon/ctl/commands.h"
#include "daemon/ctl/output.h"

enum status workers_list(struct client *client, Deltad__V1__ListWorkersResponse **list,
                         struct error *error) {
    Deltad__V1__ListWorkersRequest request = DELTAD__V1__LIST_WORKERS_REQUEST__INIT;
    ProtobufCMessage *reply = NULL;
    enum status status = client_call(client, "Admin/ListWorkers", &request.base,
                                     &deltad__v1__list_workers_response__descriptor, &reply, error);
    *list = (Deltad__V1__ListWorkersResponse *)reply;
    return status;
}

static void print_table(const Deltad__V1__ListWorkersResponse *list) {
    int width = (int)strlen("ADDRESS");
    for (size_t i = 0; i < list->n_workers; i++) {
        width = MAX(width, (int)strlen(list->workers[i]->address));
    }
    for (size_t i = 0; i < list->n_absent; i++) {
        width = MAX(width, (int)strlen(list->absent[i]->address));
    }
    output_line(stdout, "%-*s  %-7s  %-10s %8s %8s %8s %13s %19s  %s", width, "ADDRESS", "ROLE",
                "STATE", "PID", "RUNNING", "WAITING", "SLOTS", "CACHE TOKENS", "DEVICE");
    for (size_t i = 0; i < list->n_workers; i++) {
        const Deltad__V1__Worker *worker = list->workers[i];
        char slots[32];
        char tokens[48];
        snprintf(slots, sizeof(slots), "%u/%u", worker->used_slots, worker->total_slots);
        snprintf(tokens, sizeof(tokens), "%ju/%ju",
                 (uintmax_t)worker->used_pages * worker->page_tokens,
                 (uintmax_t)worker->total_pages * worker->page_tokens);
        output_line(stdout, "%-*s  %-7s  %-10s %8u %8u %8u %13s %19s  %s", width, worker->address,
                    worker->role, worker->state, worker->pid, worker->running, worker->waiting,
                    slots, tokens, worker->device);
    }
    for (size_t i = 0; i < list->n_absent; i++) {
        const Deltad__V1__Worker *worker = list->absent[i];
        output_line(stdout, "%-*s  %-7s  %-10s %s", width, worker->address, "-", worker->state,
                    worker->detail);
    }
}

static void print_json(const Deltad__V1__ListWorkersResponse *list) {
    json_t *object = output_message_json(&list->base);
    json_t *workers = json_object_get(object, "workers");
    json_array_extend(workers, json_object_get(object, "absent"));
    output_json(stdout, workers);
    json_decref(object);
}

enum status command_workers(struct client *client, int argc, char **argv, struct error *error) {
    bool json = false;
    const struct flag flags[] = {{"json", NULL, "Print an array of objects", .toggle = &json}};
    struct command command = {
        .usage = "deltactl workers [options]",
        .summary = "Lists the coordinator's workers and their load.",
        .flags = flags,
        .flag_count = COUNT_OF(flags),
    };
    Deltad__V1__ListWorkersResponse *list;
    if (client_parse(client, command, &argc, argv, error) != STATUS_OK ||
        client_open(client, error) != STATUS_OK ||
        workers_list(client, &list, error) != STATUS_OK) {
        return error->status;
    }
    if (json) {
        print_json(list);
    } else {
        print_table(list);
    }
    client_release(&list->base);
    return STATUS_OK;
}

enum status command_drain(struct client *client, int argc, char **argv, struct error *error) {
    struct command command = {
        .usage = "deltactl drain [options] WORKER",
        .summary =
            "Has a worker, named by its address or pid, take no new work and exit when it has\n"
            "none left. Follow it with deltactl workers.",
        .most_operands = 1,
    };
    if (client_parse(client, command, &argc, argv, error) != STATUS_OK) {
        return error->status;
    }
    if (argc < 2) {
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "name a worker by its address or pid; see deltactl workers");
    }
    Deltad__V1__DrainRequest request = DELTAD__V1__DRAIN_REQUEST__INIT;
    request.worker = argv[1];
    ProtobufCMessage *reply;
    if (client_open(client, error) != STATUS_OK ||
        client_call(client, "Admin/Drain", &request.base, &deltad__v1__drain_response__descriptor,
                    &reply, error) != STATUS_OK) {
        return error->status;
    }
    client_release(reply);
    output_line(stdout, "%s is draining", argv[1]);
    return STATUS_OK;
}
