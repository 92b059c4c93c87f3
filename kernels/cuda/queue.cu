#include "kernels/cuda/queue.cuh"

#include <cudaTypedefs.h>

void queue_check(struct queue *queue, cudaError_t result, const char *what) {
    if (result != cudaSuccess && queue->error.status == STATUS_OK) {
        enum status status =
            result == cudaErrorMemoryAllocation ? STATUS_RESOURCE_EXHAUSTED : STATUS_INTERNAL;
        error_set(&queue->error, status, "CUDA failed in %s: %s", what, cudaGetErrorString(result));
    }
}

void launch_packed(struct queue *queue, const void *kernel, const launch_shape &shape,
                   void **arguments) {
    cudaStream_t stream = queue_stream(queue);
    cudaFuncAttributes current = {};
    queue_check(queue, cudaFuncGetAttributes(&current, kernel), "loading a kernel");
    if (current.preferredShmemCarveout != cudaSharedmemCarveoutMaxShared) {
        cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared);
    }
    if (shape.shared_bytes > size_t(current.maxDynamicSharedSizeBytes)) {
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             int(shape.shared_bytes));
    }

    cudaLaunchAttribute attributes[2] = {};
    attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[0].val.programmaticStreamSerializationAllowed = 1;
    attributes[1].id = cudaLaunchAttributeClusterDimension;
    attributes[1].val.clusterDim = {shape.cluster, 1, 1};
    unsigned attribute_count = shape.cluster > 1 ? 2 : 1;
    cudaLaunchConfig_t config = {shape.grid, shape.block, shape.shared_bytes,
                                 stream,     attributes,  attribute_count};
    cudaError_t result = cudaLaunchKernelExC(&config, kernel, arguments);
    if (result != cudaSuccess) {
        const char *name = "a launch";
        cudaFuncGetName(&name, kernel);
        queue_check(queue, result, name);
    }
}

// Found at run time, so that the program starts on a machine with no driver.
static PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
    void *function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

CUtensorMap tensor_map(struct queue *queue, CUtensorMapDataType type, const void *base,
                       std::initializer_list<tensor_axis> axes, CUtensorMapSwizzle swizzle,
                       CUtensorMapL2promotion promotion) {
    constexpr int MAX_AXES = 5;
    static const auto encode = find_encoder();
    cuuint64_t sizes[MAX_AXES];
    cuuint64_t strides[MAX_AXES];
    cuuint32_t boxes[MAX_AXES];
    cuuint32_t steps[MAX_AXES];
    assert(axes.size() <= MAX_AXES);
    unsigned rank = 0;
    for (const tensor_axis &axis : axes) {
        sizes[rank] = axis.size;
        strides[rank] = axis.stride_bytes;
        boxes[rank] = axis.box;
        steps[rank] = 1;
        rank++;
    }
    CUtensorMap map = {};
    CUresult result = encode(&map, type, rank, const_cast<void *>(base), sizes, strides + 1, boxes,
                             steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion,
                             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    queue_check(queue, result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue,
                "encoding a tensor map");
    return map;
}
