# The static runtime finds the driver when it is first used, so the programs start without one.
deltad_library(kernels_cuda common CUDA::cudart_static CUDA::cublasLt)
