# The headers are those of the NVIDIA packages beside torch, so no CUDA Toolkit is needed.
set(nvidia "${LibTorch_ROOT}/../nvidia")
if(NOT EXISTS "${nvidia}/cu13/include/crt/host_config.h")
  message(STATUS "No mock of CUDA: it needs torch for CUDA 13, and the package nvidia-cuda-crt")
  return()
endif()
include_directories("${PROJECT_SOURCE_DIR}")
include_directories(SYSTEM "${nvidia}/cu13/include" "${nvidia}/nccl/include")
set(CMAKE_CXX_VISIBILITY_PRESET default)

# Preloaded, so that it stands in for NVIDIA's libraries. torch opens two of them by name.
add_library(mock_cuda SHARED devices.cpp memory.cpp nccl.cpp streams.cpp)
foreach(name IN ITEMS libcuda.so.1 libnvidia-ml.so.1)
  file(CREATE_LINK libmock_cuda.so "${CMAKE_CURRENT_BINARY_DIR}/${name}" SYMBOLIC)
endforeach()

add_library(mock_kernels MODULE kernels.cpp)
# NDEBUG changes the layout of at::RecordFunction, and released torch is built with it.
target_compile_definitions(mock_kernels PRIVATE NDEBUG)
target_compile_options(mock_kernels PRIVATE -O1)
target_link_libraries(mock_kernels PRIVATE mock_cuda LibTorch::core
  "${LibTorch_ROOT}/lib/libtorch_cuda.so" "${LibTorch_ROOT}/lib/libc10_cuda.so")
