#include "worker/model/safetensors.h"

#include <inttypes.h>
#include <jansson.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "common/alloc.h"
#include "common/arith.h"

static const struct {
    const char *name;
    size_t bytes;
} TYPES[] = {
    [TENSOR_BF16] = {"BF16", 2},
    [TENSOR_F32] = {"F32", 4},
    [TENSOR_FP8] = {"F8_E4M3", 1},
};

size_t tensor_type_bytes(enum tensor_type type) {
    return TYPES[type].bytes;
}

static enum status parse_type(const char *name, enum tensor_type *type, struct error *error) {
    for (size_t i = 0; i < COUNT_OF(TYPES); i++) {
        if (strcmp(name, TYPES[i].name) == 0) {
            *type = (enum tensor_type)i;
            return STATUS_OK;
        }
    }
    return error_set(error, STATUS_INVALID_ARGUMENT,
                     "its type is %s, and only BF16, F32 and F8_E4M3 are read", name);
}

static enum status parse_tensor(json_t *entry, struct tensor *tensor, struct error *error) {
    const char *type = NULL;
    json_t *shape = NULL;
    json_int_t begin = 0;
    json_int_t end = 0;
    if (json_unpack(entry, "{s:s, s:o, s:[II!]}", "dtype", &type, "shape", &shape, "data_offsets",
                    &begin, &end) != 0 ||
        !json_is_array(shape) || json_array_size(shape) > TENSOR_MAX_RANK || begin < 0 ||
        end < begin) {
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "its dtype, shape or data_offsets is malformed");
    }
    enum status status = parse_type(type, &tensor->type, error);
    if (status != STATUS_OK) {
        return status;
    }
    tensor->rank = (int32_t)json_array_size(shape);
    tensor->offset = begin;
    tensor->bytes = tensor_type_bytes(tensor->type);
    for (int32_t axis = 0; axis < tensor->rank; axis++) {
        const json_t *size = json_array_get(shape, axis);
        tensor->shape[axis] = json_integer_value(size);
        if (!json_is_integer(size) || json_integer_value(size) < 0 ||
            __builtin_mul_overflow(tensor->bytes, tensor->shape[axis], &tensor->bytes)) {
            return error_set(error, STATUS_INVALID_ARGUMENT, "its shape is malformed");
        }
    }
    if (tensor->bytes != (uint64_t)(end - begin)) {
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "its shape needs %" PRIu64 " bytes, and its data_offsets span %lld",
                         tensor->bytes, end - begin);
    }
    return STATUS_OK;
}

static int compare_offsets(const void *left, const void *right) {
    const struct tensor *a = left;
    const struct tensor *b = right;
    if (a->offset != b->offset) {
        return a->offset < b->offset ? -1 : 1;
    }
    return (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

static enum status check_coverage(const struct tensor_list *list, uint64_t data_bytes,
                                  struct error *error) {
    uint64_t end = 0;
    for (size_t i = 0; i < list->count; i++) {
        if (list->tensors[i].offset != end) {
            return error_set(error, STATUS_INVALID_ARGUMENT,
                             "tensor %s overlaps the one before it, or leaves a gap",
                             list->tensors[i].name);
        }
        end += list->tensors[i].bytes;
    }
    if (end != data_bytes) {
        return error_set(error, STATUS_DATA_LOSS,
                         "the file is %s: it has %" PRIu64 " bytes of data, and its header lists "
                         "%" PRIu64 "; download it again",
                         data_bytes < end ? "cut" : "too long", data_bytes, end);
    }
    return STATUS_OK;
}

static enum status parse_entries(json_t *root, struct tensor_list *list, struct error *error) {
    const char *name = NULL;
    json_t *entry = NULL;
    json_object_foreach(root, name, entry) {
        if (strcmp(name, "__metadata__") == 0) {
            continue;
        }
        struct tensor *tensor = &list->tensors[list->count++];
        tensor->name = alloc_string(name);
        if (parse_tensor(entry, tensor, error) != STATUS_OK) {
            return error_prefix(error, "tensor %s", name);
        }
    }
    qsort(list->tensors, list->count, sizeof *list->tensors, compare_offsets);
    return STATUS_OK;
}

enum status safetensors_parse(const char *header, size_t header_bytes, uint64_t data_bytes,
                              struct tensor_list *list, struct error *error) {
    *list = (struct tensor_list){0};
    json_error_t problem;
    json_t *root = json_loadb(header, header_bytes, JSON_REJECT_DUPLICATES, &problem);
    if (!json_is_object(root)) {
        json_decref(root);
        return error_set(error, STATUS_INVALID_ARGUMENT, "the header is damaged: %s",
                         root == NULL ? problem.text : "not a JSON object");
    }
    list->tensors = alloc_array(json_object_size(root), sizeof *list->tensors);
    enum status status = parse_entries(root, list, error);
    json_decref(root);
    if (status == STATUS_OK) {
        status = check_coverage(list, data_bytes, error);
    }
    if (status != STATUS_OK) {
        tensor_list_free(list);
    }
    return status;
}

void tensor_list_free(struct tensor_list *list) {
    for (size_t i = 0; i < list->count; i++) {
        free(list->tensors[i].name);
    }
    free(list->tensors);
    *list = (struct tensor_list){0};
}
