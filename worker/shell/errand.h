// Plans and places as they travel between a pipeline's stages. What is read is checked against the
// engine's limits.
#pragma once

#include "proto/pipeline.pb-c.h"
#include "worker/shell/engine.h"

// The messages borrow from their arguments.
Deltad__Pipeline__Step *errand_write_step(const struct plan *plan);
void errand_free_step(Deltad__Pipeline__Step *step);
Deltad__Pipeline__Place errand_write_place(const struct place *place);

// NULL if it is not valid. Release it with plan_free.
struct plan *errand_read_step(const struct engine *engine, const Deltad__Pipeline__Step *step);

// The place borrows from the message, which may be NULL.
bool errand_read_place(const struct engine *engine, const Deltad__Pipeline__Place *message,
                       struct place *place);
