// A model's weights in device memory, in the fused forms that the operations take.
#pragma once

#include "kernels/device.h"
#include "worker/model/config.h"

struct dense_weights {
    struct rms_norm norm;
    const bf16 *gate_up; // [gate rows, then up rows: 2 * dense_width][hidden]
    const bf16 *down;    // [hidden][dense_width]
};

// Of `kda` and `mla`, and of `dense` and `moe`, only the one that the config names is set.
struct layer_weights {
    struct rms_norm mixer_norm;
    const bf16 *mixer_in;  // [KDA_PROJECTED_WIDTH or MLA_PROJECTED_WIDTH][hidden]; padding is 0.
    const bf16 *mixer_out; // [hidden][heads * 128]
    struct kda_weights kda;
    struct mla_weights mla;
    struct dense_weights dense;
    struct moe_weights moe;
};

struct weights {
    const bf16 *embedding; // [vocab][hidden]
    struct layer_weights layers[MODEL_MAX_LAYERS];
    struct rms_norm final_norm;
    const bf16 *head; // [vocab][hidden]

    bool fp8_experts;
    uint64_t fingerprint; // Of every tensor, and the same on both back ends.
    // The term of that sum for what no other rank holds. Adding the other ranks' terms gives the
    // fingerprint of the whole model.
    uint64_t own_fingerprint;
    void *memory; // The one allocation that holds them all.
    size_t bytes;
};

// How a rank compares a value with its group's. All ranks call it together, and each is told the
// first rank whose value is not rank 0's, or 0 if there is none.
struct rank_poll {
    int32_t (*find_dissenter)(void *context, uint64_t value);
    void *context;
};

struct weights_options {
    const char *folder; // The checkpoint.
    bool synthetic;     // Seeded weights, made on the device; no file is read.
    // Quantize the experts. Those of an FP8 checkpoint stay as they are, with or without this, and
    // its other matrices are widened to bf16.
    bool fp8_experts;
    struct rank_poll ranks; // Zeros outside a group. With it, the checkpoints must be equal.
};

// The device memory that weights_load would take. It reads the files' headers and no weights.
enum status weights_measure(const struct model_config *config, struct weights_options options,
                            uint64_t *bytes, struct error *error);

// Checks every file and the device's free memory before it allocates, and logs its progress.
enum status weights_load(struct device *device, const struct model_config *config,
                         struct weights_options options, struct weights **weights,
                         struct error *error);
void weights_free(struct device *device, struct weights *weights);
