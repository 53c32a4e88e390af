# libgradplan.so, which C++ trainers link, and its CMake package.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# torch's own header for Gloo includes these, and torch does not ship them.
find_path(GLOO_INCLUDE_DIR gloo/algorithm.h HINTS "${LibTorch_ROOT}/include")
if(NOT GLOO_INCLUDE_DIR)
  message(FATAL_ERROR "Gloo's headers are missing. Run `apt-get install libgloo-dev`, or leave the "
                      "C++ library out with -DGRADPLAN_LIBRARY=OFF.")
endif()

file(GLOB library_sources CONFIGURE_DEPENDS runtime/api/trainer/*.cpp)
add_library(gradplan SHARED ${library_sources})
file(GLOB public_headers runtime/api/include/gradplan/*.h)
target_sources(gradplan PUBLIC FILE_SET HEADERS BASE_DIRS runtime/api/include FILES ${public_headers})
target_include_directories(gradplan SYSTEM PRIVATE "${GLOO_INCLUDE_DIR}")
target_compile_definitions(gradplan PRIVATE USE_C10D_GLOO)
target_compile_features(gradplan PUBLIC cxx_std_20)
target_link_libraries(gradplan PUBLIC LibTorch::all PRIVATE gradplan_api)
target_link_options(gradplan PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
set_target_properties(gradplan PROPERTIES INSTALL_RPATH "${LibTorch_ROOT}/lib")

# The layout of c10d's NCCL backend depends on nccl.h, so the one that torch came with goes first.
find_package(CUDAToolkit QUIET)
find_path(NCCL_INCLUDE_DIR nccl.h HINTS "${LibTorch_ROOT}/../nvidia/nccl/include")
if(CUDAToolkit_FOUND AND NCCL_INCLUDE_DIR AND EXISTS "${LibTorch_ROOT}/lib/libtorch_cuda.so")
  target_include_directories(gradplan SYSTEM PRIVATE "${NCCL_INCLUDE_DIR}" ${CUDAToolkit_INCLUDE_DIRS})
  target_compile_definitions(gradplan PRIVATE USE_C10D_NCCL)
  target_link_libraries(gradplan PRIVATE "${LibTorch_ROOT}/lib/libtorch_cuda.so"
                                         "${LibTorch_ROOT}/lib/libc10_cuda.so")
else()
  message(STATUS "No CUDA Toolkit, NCCL or torch with CUDA: joinWorld() will refuse kCUDA")
endif()

# A wheel installs only its own component.
set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/gradplan")
configure_file(cmake/gradplanConfig.cmake.in gradplanConfig.cmake @ONLY)
write_basic_package_version_file(gradplanConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS gradplan EXPORT gradplanTargets
        LIBRARY COMPONENT library FILE_SET HEADERS COMPONENT library)
install(EXPORT gradplanTargets NAMESPACE gradplan:: DESTINATION "${package_dir}" COMPONENT library)
install(FILES "${PROJECT_BINARY_DIR}/gradplanConfig.cmake"
              "${PROJECT_BINARY_DIR}/gradplanConfigVersion.cmake" cmake/FindLibTorch.cmake
        DESTINATION "${package_dir}" COMPONENT library)
