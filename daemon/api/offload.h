// The threads that tokenize and parse, so that the loop never waits for a long input.
#pragma once

#include <stddef.h>

#include "common/mailbox.h"
#include "common/status.h"

struct offload;

struct offload *offload_create(struct mailbox *mailbox);

// As service_offload.
enum status offload_submit(struct offload *offload, size_t input_bytes,
                           void (*work)(void *argument), void (*done)(void *argument),
                           void *argument, struct error *error);

// Does the work that is left. Its `done` calls are then in the mailbox.
void offload_destroy(struct offload *offload);
