// Dense products through cuBLASLt.
#include "kernels/cuda/queue.cuh"

#include <cublasLt.h>

constexpr size_t WORKSPACE_BYTES = 32 << 20; // What NVIDIA recommends for Hopper.

struct blas {
    cublasLtHandle_t handle;
    void *workspace;
};

static void check(struct queue *queue, cublasStatus_t result) {
    if (result != CUBLAS_STATUS_SUCCESS && queue->error.status == STATUS_OK) {
        error_set(&queue->error, STATUS_INTERNAL, "cuBLASLt failed: %s",
                  cublasLtGetStatusString(result));
    }
}

struct blas *blas_open(struct queue *queue) {
    struct blas *blas = new struct blas();
    check(queue, cublasLtCreate(&blas->handle));
    queue_check(queue, cudaMalloc(&blas->workspace, WORKSPACE_BYTES), "allocating a workspace");
    return blas;
}

void blas_close(struct blas *blas) {
    if (blas->handle != nullptr) {
        cublasLtDestroy(blas->handle);
    }
    cudaFree(blas->workspace);
    delete blas;
}

static cublasLtMatrixLayoutOpaque_t layout(struct queue *queue, cudaDataType type, int width,
                                           int lines, int64_t stride) {
    cublasLtMatrixLayoutOpaque_t result;
    check(queue, cublasLtMatrixLayoutInit(&result, type, width, lines, stride ? stride : width));
    return result;
}

// cuBLASLt is column-major, so it is asked for the transpose of the output.
void blas_product(struct queue *queue, const dense_product &p) {
    cublasLtMatmulDescOpaque_t operation;
    check(queue, cublasLtMatmulDescInit(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    cublasOperation_t transpose = CUBLAS_OP_T;
    check(queue, cublasLtMatmulDescSetAttribute(&operation, CUBLASLT_MATMUL_DESC_TRANSA, &transpose,
                                                sizeof transpose));
    auto weight = layout(queue, CUDA_R_16BF, p.depth, p.columns, p.weight_stride);
    auto in = layout(queue, CUDA_R_16BF, p.depth, p.rows, p.in_stride);
    auto out =
        layout(queue, p.float_out ? CUDA_R_32F : CUDA_R_16BF, p.columns, p.rows, p.out_stride);
    float alpha = 1;
    float beta = p.add ? 1 : 0;
    check(queue, cublasLtMatmul(queue->blas->handle, &operation, &alpha, p.weight, &weight, p.in,
                                &in, &beta, p.out, &out, p.out, &out, nullptr,
                                queue->blas->workspace, WORKSPACE_BYTES, queue_stream(queue)));
}
