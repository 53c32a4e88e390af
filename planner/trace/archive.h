#pragma once

#include "planner/ir/parameter.h"
#include "planner/trace/script_graph.h"

// What a TorchScript archive tells of a model beyond what running it shows.

namespace gradplan {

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
