#pragma once

#include "planner/trace/values.h"

#include <torch/csrc/jit/api/module.h>

#include <optional>
#include <string>

namespace gradplan {

/// The dotted name under which the graph's module holds this value, if it is an attribute.
std::optional<std::string> attributeName(const torch::jit::Value* value);

/// With every call inlined. Each node remembers the calls that led to it.
std::shared_ptr<torch::jit::Graph> inlinedCopy(torch::jit::Function& function);

struct InlinedForward {
  std::shared_ptr<torch::jit::Graph> graph;
  std::vector<torch::jit::Node*> keptCalls;
};

/// A copy of `forward` with all calls inlined, but for those of the submodules that `keeps` names.
InlinedForward inlineForward(const torch::jit::Module& module,
                             llvm::function_ref<bool(const std::string&)> keeps);

void forEachNode(torch::jit::Block* block, llvm::function_ref<void(torch::jit::Node*)> visit);

} // namespace gradplan
