#include "runtime/memory/reentrant_call.h"

#include "planner/trace/engine.h"

#include <ATen/autocast_mode.h>
#include <llvm/ADT/DenseSet.h>
#include <llvm/ADT/ScopeExit.h>

namespace gradplan {

namespace autograd = torch::autograd;

/// The graph that the function made, held apart from the tensors that the model goes on with.
struct ReentrantCall::InnerGraph {
  std::vector<at::Tensor> record(const Function& function, at::TensorList inputs) {
    for (const at::Tensor& input : inputs)
      inputEdges.push_back(edgeOf(input));
    // A cast that autocast has cached would tie this graph to another.
    const bool caches = at::autocast::is_autocast_cache_enabled();
    at::autocast::set_autocast_cache_enabled(false);
    const auto restore =
        llvm::make_scope_exit([&] { at::autocast::set_autocast_cache_enabled(caches); });
    const at::AutoGradMode recording(true);
    nodes = engine::NodeRange::startingNow();
    std::vector<at::Tensor> outputs = function();
    nodes.endNow();

    for (const at::Tensor& output : outputs) {
      values.push_back(output.defined() ? output.detach() : output);
      outputEdges.push_back(edgeOf(output));
    }
    // The checkpoint gives each output its own node. That must not happen to a leaf of our graph,
    // and the base of a view would still hold ours.
    for (at::Tensor& output : outputs) {
      const auto isOutput = [&](const at::Tensor& input) { return input.is_same(output); };
      if (!output.defined() || !output.requires_grad() || llvm::any_of(inputs, isOutput))
        continue;
      if (output.is_leaf())
        output = output.detach();
      else if (output.is_view() && isInner(output._base().grad_fn().get()))
        autograd::impl::set_gradient_edge(at::Tensor(output._base()), {});
    }
    versions.add(outputs);
    return outputs;
  }

  /// The outputs, as if the function had just made them from these copies of its inputs.
  std::vector<at::Tensor> outputsFrom(at::TensorList copies) {
    llvm::DenseSet<const engine::Node*> seen;
    std::vector<autograd::Edge*> unvisited;
    unvisited.reserve(outputEdges.size());
    for (autograd::Edge& edge : outputEdges)
      unvisited.push_back(&edge);
    while (!unvisited.empty()) {
      autograd::Edge& edge = *unvisited.back();
      unvisited.pop_back();
      if (!edge.is_valid())
        continue;
      if (const auto input = llvm::find(inputEdges, edge); input != inputEdges.end()) {
        edge = edgeOf(copies[input - inputEdges.begin()]);
      } else if (isInner(edge.function.get()) && seen.insert(edge.function.get()).second) {
        for (autograd::Edge& next : edge.function->next_edges())
          unvisited.push_back(&next);
      }
    }
    for (auto [value, edge] : llvm::zip(values, outputEdges)) {
      if (edge.is_valid())
        autograd::impl::set_gradient_edge(value, std::move(edge));
    }
    return std::move(values);
  }

  static autograd::Edge edgeOf(const at::Tensor& tensor) {
    return tensor.defined() && tensor.requires_grad() ? autograd::impl::gradient_edge(tensor)
                                                      : autograd::Edge();
  }

  bool isInner(const engine::Node* node) const { return node && nodes.holds(*node); }

  engine::NodeRange nodes;
  std::vector<autograd::Edge> inputEdges;
  std::vector<autograd::Edge> outputEdges;
  std::vector<at::Tensor> values;
  /// Of what the graph may have saved and others can reach. A recompute is immune to such changes.
  Versions versions;
  int64_t versionsWhenMade = 0;
};

std::vector<at::Tensor> ReentrantCall::forward(const Function& function, at::TensorList inputs) {
  const auto graph = mayKeep() ? std::make_shared<InnerGraph>() : nullptr;
  beginForward(graph);
  std::vector<at::Tensor> outputs;
  try {
    if (const std::optional<Effects>& effects = record().effects; graph && effects) {
      graph->versions = effects->reads;
      outputs = graph->record(function, inputs);
      graph->versionsWhenMade = graph->versions.sum();
    } else {
      outputs = function();
    }
  } catch (...) {
    abandon();
    throw;
  }
  if (const std::optional<CheckpointReason> obstacle = endForward(outputs))
    revoke(*obstacle);
  return outputs;
}

std::vector<at::Tensor> ReentrantCall::backward(const Function& function, at::TensorList inputs) {
  if (const auto graph = std::static_pointer_cast<InnerGraph>(beginBackward())) {
    if (graph->versions.sum() == graph->versionsWhenMade)
      return graph->outputsFrom(inputs);
    revoke(CheckpointReason::Overwritten);
  }
  return measuringNeed(function);
}

} // namespace gradplan
