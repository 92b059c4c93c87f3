# Compilers and the flags that every target shares.

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_FLAGS_RELEASE "-O2") # Assertions stay on: a crash is better than a wrong answer.
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)

include_directories(${PROJECT_SOURCE_DIR})
add_compile_definitions(_GNU_SOURCE DELTAD_VERSION="${PROJECT_VERSION}")
add_compile_options("$<$<COMPILE_LANGUAGE:C>:-Wall;-Wextra;-Wshadow;-Wvla;-Wstrict-prototypes>")

if(DELTAD_SANITIZE)
  set(sanitize -fsanitize=${DELTAD_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -g1)
  add_compile_options("$<$<COMPILE_LANGUAGE:C>:${sanitize}>")
  add_link_options(-fsanitize=${DELTAD_SANITIZE})
endif()

if(DELTAD_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(DELTAD_CUDA AND CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_ARCHITECTURES OFF) # CMake 3.25 cannot spell sm_90a.
  enable_language(CUDA)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
    set(DELTAD_HAS_CUDA ON)
  else()
    message(WARNING "${CMAKE_CUDA_COMPILER} is CUDA ${CMAKE_CUDA_COMPILER_VERSION}, and the GPU "
      "back end needs 13, so this build is for the CPU alone. To use a GPU, put CUDA 13's nvcc "
      "first on the PATH and delete ${PROJECT_BINARY_DIR}.")
  endif()
endif()
if(DELTAD_HAS_CUDA)
  find_package(CUDAToolkit REQUIRED)
  set(CMAKE_CUDA_FLAGS_RELEASE "-O3")
  string(APPEND CMAKE_CUDA_FLAGS " -std=c++20 -gencode=arch=compute_90a,code=sm_90a -Xcompiler=-Wall")
else()
  message(STATUS "Building without the CUDA back end")
endif()
