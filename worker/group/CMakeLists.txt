deltad_library(worker_group net proto)

if(DELTAD_HAS_CUDA)
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
  find_library(NCCL_LIBRARY nccl HINTS ${CUDAToolkit_LIBRARY_DIR})
  if(NCCL_INCLUDE_DIR AND NCCL_LIBRARY)
    target_include_directories(worker_group SYSTEM PRIVATE
      ${NCCL_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS})
    target_link_libraries(worker_group PUBLIC ${NCCL_LIBRARY})
    target_compile_definitions(worker_group PRIVATE DELTAD_HAS_NCCL)
  else()
    message(STATUS "Building without NCCL: GPUs cannot form groups")
  endif()
endif()
