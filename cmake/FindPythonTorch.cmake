# Finds the LibTorch inside the torch package of Python_EXECUTABLE.
#
# torch's own CMake package demands a CUDA toolkit whenever torch was built with CUDA. gradplan
# reaches devices through c10's generic interfaces alone, so it needs neither the toolkit nor
# libtorch_cuda, and one build serves both Gloo and NCCL.
#
# Defines PythonTorch_VERSION and the targets PythonTorch::torch and PythonTorch::python.

execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import torch; print(torch.__path__[0], torch.__version__, int(torch.compiled_with_cxx11_abi()), sep=';')"
  OUTPUT_VARIABLE torch_facts
  OUTPUT_STRIP_TRAILING_WHITESPACE
  ERROR_VARIABLE torch_error
  RESULT_VARIABLE torch_status)
if(NOT torch_status EQUAL 0)
  message(FATAL_ERROR "gradplan is built against the torch that it will run with, and "
                      "${Python_EXECUTABLE} cannot import one. Run `pip install torch`, then build "
                      "with `pip install --no-build-isolation`.\n${torch_error}")
endif()
list(GET torch_facts 0 torch_root)
list(GET torch_facts 1 PythonTorch_FULL_VERSION)
list(GET torch_facts 2 torch_cxx11_abi)
string(REGEX MATCH "^[0-9]+\\.[0-9]+" PythonTorch_VERSION "${PythonTorch_FULL_VERSION}")

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(PythonTorch REQUIRED_VARS torch_root VERSION_VAR PythonTorch_VERSION)

add_library(PythonTorch::torch INTERFACE IMPORTED)
target_include_directories(PythonTorch::torch INTERFACE "${torch_root}/include")
# NDEBUG changes the layout of at::RecordFunction, and released torch is built with it.
target_compile_definitions(PythonTorch::torch INTERFACE _GLIBCXX_USE_CXX11_ABI=${torch_cxx11_abi}
                                                        NDEBUG USE_DISTRIBUTED)
target_link_libraries(PythonTorch::torch INTERFACE "${torch_root}/lib/libtorch_cpu.so"
                                                   "${torch_root}/lib/libc10.so")

# torch ships the pybind11 that it was built with. Any other could not convert torch's own types.
add_library(PythonTorch::python INTERFACE IMPORTED)
target_link_libraries(PythonTorch::python INTERFACE "${torch_root}/lib/libtorch_python.so"
                                                    PythonTorch::torch)
