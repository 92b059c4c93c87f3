deltad_library(kernels_cpu common)
