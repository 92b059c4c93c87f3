// Plain HTTP probes, for a kubelet, which cannot speak the cluster's mutual TLS. They have a thread
// of their own, so they answer while the weights load and when the event loop is stuck.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/status.h"

struct health;

enum status health_open(const char *address, struct health **health, struct error *error);
void health_close(struct health *health);

// /health is 200 while `ready`. /livez is 200 until `progress_ns`, the last time that the worker
// was known to get on, is long past.
void health_update(struct health *health, bool ready, int64_t progress_ns);
