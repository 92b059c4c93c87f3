// Where each of a model's tensors goes in the one allocation that holds its weights.
#pragma once

#include "worker/model/layout.h"
#include "worker/model/safetensors.h"
#include "worker/model/weights.h"

enum {
    PIECE_NAME_BYTES = 96
};

// What a tensor does, which is all that making a synthetic one takes.
enum piece_role {
    ROLE_EMBEDDING,
    ROLE_GAIN,
    ROLE_INPUT,  // A matrix, or a convolution, inside a block.
    ROLE_OUTPUT, // A matrix that adds to the residual stream.
    ROLE_DECAY_UP,
    ROLE_A_LOG,
    ROLE_DT_BIAS,
    ROLE_ROUTER_BIAS,
};

// A rectangle of a stored tensor, packed at `offset`. Only shared experts are not whole tensors.
struct piece {
    char name[PIECE_NAME_BYTES];
    enum piece_role role;
    enum tensor_type type; // In memory; the file's may differ.
    uint64_t tensor_rows;  // A vector is one row.
    uint64_t tensor_columns;
    uint64_t first_row;
    uint64_t first_column;
    uint64_t rows;
    uint64_t columns;
    uint64_t offset;
    uint64_t scales_offset; // Of an FP8 piece: a float for each row.
    bool own;               // Only one rank of a group holds it.
    bool elsewhere;         // Another rank holds it, so it has no place here.
};

// A pointer in `struct weights`, and the offset that it is to hold.
struct binding {
    void *pointer;
    uint64_t offset;
};

// The pieces, their scales and the gaps, which hold zeros, tile the allocation.
struct catalog {
    struct piece *pieces;
    size_t piece_count;
    size_t piece_capacity;
    struct byte_range *gaps;
    size_t gap_count;
    size_t gap_capacity;
    struct binding *bindings;
    size_t binding_count;
    size_t binding_capacity;
    uint64_t bytes;
    uint64_t expert_parameters;
};

// Follows weights->fp8_experts, sets the constants in `weights`, and notes where its pointers are.
void catalog_build(struct catalog *catalog, const struct model_config *config,
                   struct weights *weights);

// Points those pointers into `memory`.
void catalog_bind(const struct catalog *catalog, char *memory);

void catalog_free(struct catalog *catalog);

// What fills some rows of an FP8 piece from `in`.
struct quantize_args piece_quantization(const struct piece *piece, uint64_t first_row,
                                        uint64_t rows, const bf16 *in, char *memory);
