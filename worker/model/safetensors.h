// The header of a safetensors file.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "common/status.h"

enum {
    TENSOR_MAX_RANK = 8
};

enum tensor_type {
    TENSOR_BF16,
    TENSOR_F32,
    TENSOR_FP8, // E4M3
};

struct tensor {
    char *name;
    enum tensor_type type;
    int32_t rank;
    uint64_t shape[TENSOR_MAX_RANK];
    uint64_t offset; // From the end of the header.
    uint64_t bytes;
};

struct tensor_list {
    struct tensor *tensors; // In the order of their data.
    size_t count;
};

size_t tensor_type_bytes(enum tensor_type type);

// `header` is the JSON text and `data_bytes` the size of what follows it, which the tensors must
// cover exactly. On failure the list is empty.
enum status safetensors_parse(const char *header, size_t header_bytes, uint64_t data_bytes,
                              struct tensor_list *list, struct error *error);
void tensor_list_free(struct tensor_list *list);
