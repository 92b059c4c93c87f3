// Between the worker protocol and the coordinator's core. Pure, like the core.
#pragma once

#include "daemon/core/coordinator.h"
#include "proto/worker.pb-c.h"

// Feeds the core one batch from the worker at `address`; a Hello joins it. Context replies are left
// to the caller. After a failure, the caller ends the call and has the worker leave.
enum status wire_hear(struct coordinator *core, int64_t now_ns, uint64_t worker,
                      const char *address, const Deltad__Worker__Events *events,
                      struct error *error);

// Gives `send` the order as a command, which is borrowed until it returns.
void wire_order(const struct order *order,
                void (*send)(void *context, Deltad__Worker__Command *command), void *context);

// It borrows from `name`.
Deltad__Worker__ContextName wire_context_name(const struct context_name *name);
