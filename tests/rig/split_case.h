// One rank's mixture-of-experts block, with the other ranks' parts run in place of an exchange.
#pragma once

#include "tests/rig/rig.h"

// Allocates the parcels, poisoned, with room for what the other ranks would send.
struct dispatch_args split_case_open(struct rig *rig, const struct moe_args *moe,
                                     struct expert_split split, bool packed);

// Returns the lines in each rank's parcel, on the host.
const int32_t *split_case_dispatch(struct rig *rig, const struct dispatch_args *args);

// What `rank` runs on that parcel, and what this rank runs on the shared experts' one.
struct experts_args split_case_routed(const struct dispatch_args *args, int32_t rank,
                                      int32_t line_count);
struct experts_args split_case_shared(const struct dispatch_args *args);

// The whole block. Returns as split_case_dispatch does.
const int32_t *split_case_run(struct rig *rig, const struct dispatch_args *args);
