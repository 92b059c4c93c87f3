// The first byte is the size of the data, and the rest the header. The tensors of a header that is
// accepted cover the data exactly, each with the size that its shape gives.
#include "tests/fuzz/support.h"

#include <assert.h>

#include "worker/model/safetensors.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
    struct tensor_list list = {0};
    struct error error;
    if (bytes == 0 ||
        safetensors_parse((const char *)data + 1, bytes - 1, data[0], &list, &error)) {
        return 0;
    }
    uint64_t end = 0;
    for (size_t i = 0; i < list.count; i++) {
        const struct tensor *tensor = &list.tensors[i];
        double expected_bytes = (double)tensor_type_bytes(tensor->type);
        for (int32_t axis = 0; axis < tensor->rank; axis++) {
            expected_bytes *= (double)tensor->shape[axis];
        }
        assert(tensor->offset == end && (double)tensor->bytes == expected_bytes);
        end += tensor->bytes;
    }
    assert(end == data[0]);
    tensor_list_free(&list);
    return 0;
}
