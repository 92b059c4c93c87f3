// Looks the workers' names up again and again, on a thread of its own because DNS blocks.
#pragma once

#include <stddef.h>

struct event_base;
struct discovery;

// `found` runs on the loop after each round, with every numeric or unix address of `targets`.
struct discovery *
discovery_start(struct event_base *base, const char *const *targets, size_t count,
                void (*found)(void *context, char *const *addresses, size_t count), void *context);

// No call comes after this.
void discovery_stop(struct discovery *discovery);
