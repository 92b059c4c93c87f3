// A checkpoint's open weight files: one safetensors file, or shards with their index.
#pragma once

#include "worker/model/safetensors.h"

struct shard {
    char *path;
    int descriptor;
    uint64_t data_offset;
    struct tensor_list list;
};

struct stored_tensor {
    const struct tensor *tensor;
    const struct shard *shard;
};

struct checkpoint {
    struct shard *shards;
    size_t shard_count;
    struct stored_tensor *tensors; // By name.
    size_t tensor_count;
};

// Reads every header, and checks it against the file's size and the index. Close the checkpoint
// whatever this returns.
enum status checkpoint_open(const char *folder, struct checkpoint *checkpoint, struct error *error);
void checkpoint_close(struct checkpoint *checkpoint);

// NULL if there is none.
const struct stored_tensor *checkpoint_find(const struct checkpoint *checkpoint, const char *name);

// Reads part of a tensor's data, from any thread.
enum status checkpoint_read(const struct stored_tensor *stored, uint64_t offset, size_t bytes,
                            void *out, struct error *error);
