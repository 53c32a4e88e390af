cmake_minimum_required(VERSION 3.24)
project(gradplan VERSION 0.1.0 LANGUAGES C CXX) # LLVM's package probes with the C compiler.

option(GRADPLAN_TORCH "Build the tracer, the runtime and the Python module" ON)
option(GRADPLAN_TESTS "Build the unit tests" OFF)
option(GRADPLAN_WERROR "Treat warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# No NDEBUG: the planner's assertions are cheap, and a wrong gradient is not.
set(CMAKE_CXX_FLAGS_RELEASE "-O2")
list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake")

# GCC reports false uninitialized reads in inlined LLVM headers; clang-tidy checks ours.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>
                    $<$<BOOL:${GRADPLAN_WERROR}>:-Werror>)
add_link_options(LINKER:--as-needed)

find_package(LLVM CONFIG)
if(NOT LLVM_FOUND)
  message(FATAL_ERROR "LLVM's headers are missing. Run `apt-get install llvm-dev`, or set LLVM_DIR.")
endif()

# The layers, lowest first. Those above the line know nothing of LibTorch.

add_library(gradplan_ir STATIC
  planner/ir/graph.cpp
  planner/ir/graph_text.cpp
  planner/ir/parameter.cpp
  planner/ir/record.cpp
  planner/ir/record_reader.cpp
  planner/schedule/cost_model.cpp
  planner/schedule/explain.cpp
  planner/schedule/schedule.cpp
  planner/schedule/schedule_text.cpp)
target_include_directories(gradplan_ir PUBLIC "${PROJECT_SOURCE_DIR}")
target_include_directories(gradplan_ir SYSTEM PUBLIC ${LLVM_INCLUDE_DIRS})
target_link_libraries(gradplan_ir PUBLIC LLVMSupport)

add_library(gradplan_passes STATIC
  passes/buckets.cpp
  passes/chains.cpp
  passes/completion.cpp
  passes/interleave.cpp
  passes/merge.cpp
  passes/pipeline.cpp
  passes/rows.cpp
  passes/segments.cpp
  passes/sharing.cpp
  passes/tables.cpp
  passes/unused.cpp)
target_link_libraries(gradplan_passes PUBLIC gradplan_ir)

add_library(gradplan_protocol STATIC
  runtime/protocol/idle_watch.cpp
  runtime/protocol/phases.cpp
  runtime/protocol/progress.cpp
  runtime/protocol/replanner.cpp
  runtime/protocol/roll_call.cpp
  runtime/protocol/round.cpp
  runtime/protocol/status.cpp)
target_link_libraries(gradplan_protocol PUBLIC gradplan_ir)

add_executable(gradplan-opt tools/gradplan_opt.cpp)
target_compile_definitions(gradplan-opt PRIVATE GRADPLAN_VERSION="${PROJECT_VERSION}")
target_link_libraries(gradplan-opt PRIVATE gradplan_passes)
if(SKBUILD)
  install(TARGETS gradplan-opt DESTINATION "${SKBUILD_SCRIPTS_DIR}")
else()
  install(TARGETS gradplan-opt)
endif()

if(GRADPLAN_TESTS)
  enable_testing()
  add_subdirectory(tests/unit)
endif()

# --------------------------------------------------------------------------------------------------

if(NOT GRADPLAN_TORCH)
  return()
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(PythonTorch 2.11 REQUIRED)

add_library(gradplan_torch STATIC
  planner/trace/backward_tracer.cpp
  planner/trace/forward_tracer.cpp
  planner/trace/model.cpp
  runtime/torch/agreement.cpp
  runtime/torch/attendance.cpp
  runtime/torch/channel.cpp
  runtime/torch/collective_tap.cpp
  runtime/torch/comm_hook.cpp
  runtime/torch/coordinator.cpp
  runtime/torch/data_parallel.cpp
  runtime/torch/forward_log.cpp
  runtime/torch/gradient.cpp
  runtime/torch/hooks.cpp
  runtime/torch/interleaving.cpp
  runtime/torch/link_probe.cpp
  runtime/torch/meeting.cpp
  runtime/torch/pack.cpp
  runtime/torch/plan_keeper.cpp
  runtime/torch/reducer.cpp
  runtime/torch/replica.cpp
  runtime/torch/rows.cpp
  runtime/torch/session.cpp
  runtime/torch/slab.cpp
  runtime/torch/sparse.cpp)
target_link_libraries(gradplan_torch PUBLIC gradplan_passes gradplan_protocol PythonTorch::torch)
target_precompile_headers(gradplan_torch PRIVATE
  <torch/csrc/autograd/engine.h>
  <torch/csrc/autograd/functions/accumulate_grad.h>
  <torch/csrc/distributed/c10d/ProcessGroup.hpp>
  <llvm/Support/Error.h>
  <llvm/Support/FormatVariadic.h>)

Python_add_library(_native MODULE WITH_SOABI python/bindings.cpp)
target_link_libraries(_native PRIVATE gradplan_torch PythonTorch::python)
# Triton brings its own LLVM into the process, so ours must stay out of sight.
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
configure_file(python/_build.py.in _build.py @ONLY)
install(TARGETS _native DESTINATION gradplan)
install(FILES "${PROJECT_BINARY_DIR}/_build.py" DESTINATION gradplan)
