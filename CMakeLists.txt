cmake_minimum_required(VERSION 3.24)
project(gradplan VERSION 0.1.0 LANGUAGES C CXX) # LLVM's package probes with the C compiler.

option(GRADPLAN_TORCH "Build the tracers and the runtime" ON)
option(GRADPLAN_LIBRARY "Build the library for C++ trainers" ON)
option(GRADPLAN_PYTHON "Build the Python modules" OFF)
option(GRADPLAN_TESTS "Build the unit tests" OFF)
option(GRADPLAN_EMULATOR "Build the emulated accelerator, even without the unit tests" OFF)
option(GRADPLAN_WERROR "Treat warnings as errors" OFF)
set(GRADPLAN_SANITIZE "" CACHE STRING "What to give -fsanitize=")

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
if(GRADPLAN_SANITIZE)
  add_compile_options(-fsanitize=${GRADPLAN_SANITIZE} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${GRADPLAN_SANITIZE})
endif()

find_package(LLVM CONFIG)
if(NOT LLVM_FOUND)
  message(FATAL_ERROR "LLVM's headers are missing. Run `apt-get install llvm-dev`, or set LLVM_DIR.")
endif()

function(install_program target)
  if(SKBUILD)
    install(TARGETS ${target} DESTINATION "${SKBUILD_SCRIPTS_DIR}" COMPONENT python)
  else()
    install(TARGETS ${target} COMPONENT programs)
  endif()
endfunction()

# The layers, lowest first. Those above the line know nothing of LibTorch.

add_library(gradplan_ir STATIC
  planner/ir/graph.cpp
  planner/ir/graph_text.cpp
  planner/ir/parameter.cpp
  planner/ir/record.cpp
  planner/ir/record_reader.cpp
  planner/report/diagnostics.cpp
  planner/report/diff.cpp
  planner/report/explain.cpp
  planner/report/explain_html.cpp
  planner/report/explain_json.cpp
  planner/report/figures.cpp
  planner/report/json.cpp
  planner/report/names.cpp
  planner/report/timeline.cpp
  planner/report/words.cpp
  planner/schedule/cost_model.cpp
  planner/schedule/links.cpp
  planner/schedule/schedule.cpp
  planner/schedule/schedule_text.cpp)
target_include_directories(gradplan_ir PUBLIC "${PROJECT_SOURCE_DIR}")
target_include_directories(gradplan_ir SYSTEM PUBLIC ${LLVM_INCLUDE_DIRS})
target_link_libraries(gradplan_ir PUBLIC LLVMSupport)

add_library(gradplan_passes STATIC
  passes/buckets.cpp
  passes/chains.cpp
  passes/completion.cpp
  passes/ddp.cpp
  passes/driver.cpp
  passes/merge.cpp
  passes/pipeline.cpp
  passes/retime.cpp
  passes/rows.cpp
  passes/segments.cpp
  passes/sharing.cpp
  passes/tables.cpp
  passes/unused.cpp)
target_link_libraries(gradplan_passes PUBLIC gradplan_ir)

add_library(gradplan_protocol STATIC
  runtime/protocol/hops.cpp
  runtime/protocol/idle_watch.cpp
  runtime/protocol/interfaces.cpp
  runtime/protocol/opening.cpp
  runtime/protocol/phases.cpp
  runtime/protocol/progress.cpp
  runtime/protocol/rendezvous.cpp
  runtime/protocol/replanner.cpp
  runtime/protocol/roll_call.cpp
  runtime/protocol/round.cpp
  runtime/protocol/status.cpp)
target_link_libraries(gradplan_protocol PUBLIC gradplan_ir)

add_executable(gradplan-opt tools/gradplan_opt.cpp)
target_compile_definitions(gradplan-opt PRIVATE GRADPLAN_VERSION="${PROJECT_VERSION}")
target_link_libraries(gradplan-opt PRIVATE gradplan_passes)
install_program(gradplan-opt)

if(GRADPLAN_TESTS)
  enable_testing()
  add_subdirectory(tests/unit)
  add_subdirectory(tests/fuzz)
endif()

# --------------------------------------------------------------------------------------------------

if(NOT GRADPLAN_TORCH)
  return()
endif()

find_package(LibTorch 2.11 REQUIRED)

add_library(gradplan_torch OBJECT
  planner/trace/activations.cpp
  planner/trace/archive.cpp
  planner/trace/backward_tracer.cpp
  planner/trace/clock.cpp
  planner/trace/forward_tracer.cpp
  planner/trace/model.cpp
  planner/trace/script_graph.cpp
  planner/trace/step_tracer.cpp
  planner/trace/values.cpp
  runtime/torch/agreement.cpp
  runtime/torch/attendance.cpp
  runtime/torch/channel.cpp
  runtime/torch/checkpoint.cpp
  runtime/torch/checksum.cpp
  runtime/torch/collective_tap.cpp
  runtime/torch/comm_hook.cpp
  runtime/torch/connect.cpp
  runtime/torch/coordinator.cpp
  runtime/torch/data_parallel.cpp
  runtime/torch/drift_watch.cpp
  runtime/torch/failure.cpp
  runtime/torch/fence.cpp
  runtime/torch/forward_log.cpp
  runtime/torch/gradient.cpp
  runtime/torch/group_message.cpp
  runtime/torch/hooks.cpp
  runtime/torch/link_probe.cpp
  runtime/torch/mailbox.cpp
  runtime/torch/meeting.cpp
  runtime/torch/pack.cpp
  runtime/torch/peer_rendezvous.cpp
  runtime/torch/peer_watch.cpp
  runtime/torch/plan_keeper.cpp
  runtime/torch/reducer.cpp
  runtime/torch/replica.cpp
  runtime/torch/rows.cpp
  runtime/torch/script.cpp
  runtime/torch/session.cpp
  runtime/torch/side_channel.cpp
  runtime/torch/skip_watch.cpp
  runtime/torch/slab.cpp
  runtime/torch/sparse.cpp
  runtime/torch/step_times.cpp
  runtime/torch/stopwatch.cpp
  runtime/torch/tracing.cpp
  runtime/torch/waiting.cpp
  runtime/torch/weight_watch.cpp)
target_include_directories(gradplan_torch PUBLIC runtime/torch/include)
# NDEBUG changes the layout of at::RecordFunction, and released torch is built with it.
target_compile_definitions(gradplan_torch PUBLIC NDEBUG)
target_link_libraries(gradplan_torch PUBLIC gradplan_passes gradplan_protocol LibTorch::core)
target_precompile_headers(gradplan_torch PRIVATE
  <torch/csrc/autograd/engine.h>
  <torch/csrc/autograd/functions/accumulate_grad.h>
  <torch/csrc/distributed/c10d/ProcessGroup.hpp>
  <llvm/Support/Error.h>
  <llvm/Support/FormatVariadic.h>)

add_executable(gradplan-archive tools/gradplan_archive.cpp)
target_compile_definitions(gradplan-archive PRIVATE GRADPLAN_VERSION="${PROJECT_VERSION}")
target_link_libraries(gradplan-archive PRIVATE gradplan_torch)
# From a wheel, it looks first in the environment that it is installed into.
find_package(Python QUIET COMPONENTS Interpreter)
set(beside "$ORIGIN/../lib/python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR}/site-packages")
set_target_properties(gradplan-archive PROPERTIES INSTALL_RPATH "${beside}/torch/lib;${LibTorch_ROOT}/lib")
install_program(gradplan-archive)

if(GRADPLAN_LIBRARY)
  include(TrainerLibrary)
endif()
if(GRADPLAN_LIBRARY AND GRADPLAN_TESTS)
  add_subdirectory(tests/cpp)
endif()
if(GRADPLAN_PYTHON)
  add_subdirectory(python)
endif()
if(GRADPLAN_PYTHON AND (GRADPLAN_TESTS OR GRADPLAN_EMULATOR))
  add_subdirectory(tests/emulator)
endif()
