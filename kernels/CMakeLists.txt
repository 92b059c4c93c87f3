add_subdirectory(cpu)
deltad_library(kernels kernels_cpu common)

if(DELTAD_HAS_CUDA)
  add_subdirectory(cuda)
  target_link_libraries(kernels PUBLIC kernels_cuda)
  target_compile_definitions(kernels PRIVATE DELTAD_HAS_CUDA)
endif()
