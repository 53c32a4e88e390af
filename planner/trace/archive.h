#pragma once

#include "planner/ir/parameter.h"

#include <torch/csrc/jit/api/module.h>

// What a TorchScript archive tells of a model beyond what running it shows.

namespace gradplan {

/// The dotted name under which the graph's module holds this value, if it is an attribute.
std::optional<std::string> attributeName(const torch::jit::Value* value);

void forEachNode(torch::jit::Block* block, llvm::function_ref<void(torch::jit::Node*)> visit);
/// Visits a copy with every call inlined. Each node remembers the calls that led to it.
void forEachNode(torch::jit::Function& function, llvm::function_ref<void(torch::jit::Node*)> visit);

/// Onto the CPU, in training mode. Throws one line for a file that is not an archive.
torch::jit::Module loadArchive(const std::string& path);

/// An input such as `f32[4,16]` or `i64[4,128]`.
at::Tensor makeInput(llvm::StringRef type);

/// The type of `forward`'s one input, going by the first layer that has a weight.
std::string guessInput(const torch::jit::Module& module, int64_t batch, int64_t length);

/// Sets where `forward` first uses each parameter.
void addSources(const torch::jit::Module& module, llvm::MutableArrayRef<Parameter> parameters);

/// The places where `forward` branches or loops on the value of a tensor.
std::vector<std::string> findDataDependence(const torch::jit::Module& module);

} // namespace gradplan
