#pragma once

// The autograd engine's internals move between torch releases. This header holds all that differs,
// and all that reaches past the engine's exported functions.

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <cstddef>

namespace gradplan::engine {

using torch::autograd::GraphTask;
using torch::autograd::Node;

/// A `shared_ptr` in older releases, and an `intrusive_ptr` in newer ones.
using NodePtr = decltype(torch::autograd::Edge::function);

template <typename Kind, typename... Arguments>
NodePtr makeNode(Arguments&&... arguments) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Kind>)
    return c10::make_intrusive<Kind>(std::forward<Arguments>(arguments)...);
  else
    return std::make_shared<Kind>(std::forward<Arguments>(arguments)...);
}

/// For an event that can be timed. Newer releases deprecate the older name.
template <typename Flag = c10::EventFlag>
Flag timingFlag() {
  if constexpr (requires { Flag::TIMING; })
    return Flag::TIMING;
  else
    return Flag::BACKEND_DEFAULT;
}

/// The task that this thread is working on, or null outside backward.
///
/// The engine exports a pointer to one member of the task, but not the task. Only the task knows
/// whether it is the outermost, and whether it failed. The layout comes from the headers of the
/// torch that we were built for, and the id confirms it.
inline GraphTask* currentTask() {
  const auto* member = torch::autograd::get_current_graph_task_nodes_in_graph();
  if (!member)
    return nullptr;
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Winvalid-offsetof"
  const auto* start = reinterpret_cast<const char*>(member) - offsetof(GraphTask, nodes_in_graph_);
#pragma GCC diagnostic pop
  auto* task = reinterpret_cast<GraphTask*>(const_cast<char*>(start));
  TORCH_INTERNAL_ASSERT(static_cast<int>(task->id_) == torch::autograd::get_current_graph_task_id(),
                        "gradplan was built for another torch");
  return task;
}

/// Higher for a task that was made later.
inline uint64_t idOf(const GraphTask& task) {
  return task.id_;
}

/// How many tasks are around it.
inline size_t depthOf(const GraphTask& task) {
  return task.reentrant_depth_;
}

inline bool isOutermost(const GraphTask& task) {
  return depthOf(task) == 0;
}

inline bool retainsGraph(const GraphTask& task) {
  return task.keep_graph_;
}

inline c10::ArrayRef<Node*> rootsOf(const GraphTask& task) {
  return task.graph_roots_;
}

/// The modes that its nodes run under.
inline const at::ThreadLocalState& threadLocalsOf(const GraphTask& task) {
  return task.thread_locals_;
}

/// Keeps warnings for the thread that called backward.
inline c10::WarningHandler& warningHandlerOf(GraphTask& task) {
  return task.warning_handler_;
}

/// Whether it has finished or failed. Its final callbacks run after this turns true.
inline bool isOver(const GraphTask& task) {
  return task.future_completed_ || task.has_error_;
}

/// Whether it has failed, or has run its final callbacks too.
inline bool hasFailedOrReturned(const GraphTask& task) {
  return task.has_error_ || task.future_result_->completed();
}

/// Runs `callback` when that turns true. The thread that called backward may wake first.
inline void whenOver(GraphTask& task, std::function<void()> callback) {
  task.future_result_->addCallback(
      [callback = std::move(callback)](c10::ivalue::Future& /*result*/) { callback(); });
}

inline size_t finalCallbacks(GraphTask& task) {
  const std::scoped_lock lock(task.final_callbacks_lock_);
  return task.final_callbacks_.size();
}

/// Also from a nested task, whose own callbacks the engine would add to.
inline void queueFinalCallback(GraphTask& task, std::function<void()> callback) {
  const std::scoped_lock lock(task.final_callbacks_lock_);
  task.final_callbacks_.push_back(std::move(callback));
}

/// The same for tensors that share a version counter, as views of one buffer do.
inline const void* versionCounterOf(const at::Tensor& tensor) {
  static_assert(sizeof(c10::VariableVersion) == sizeof(void*), "it holds just the pointer");
  return *reinterpret_cast<const void* const*>(&tensor.unsafeGetTensorImpl()->version_counter());
}

/// Those that were current on the thread that called backward, if the graph is on a device.
inline std::vector<c10::Stream> callerStreams(const GraphTask& task) {
  std::vector<c10::Stream> streams;
  for (const std::optional<c10::Stream>& stream : task.caller_current_streams_) {
    if (stream)
      streams.push_back(*stream);
  }
  return streams;
}

/// Whether this thread is in the forward of a custom function, such as a reentrant checkpoint.
/// That turns off both modes of differentiation; `no_grad` turns off only one.
inline bool isInCustomForward() {
  const c10::AutogradState& state = c10::AutogradState::get_tls_state();
  return !state.get_grad_mode() && !state.get_fw_grad_mode() && !state.get_inference_mode();
}

/// False for `autograd.grad` and `backward(inputs=...)`.
inline bool runsWholeGraph(const GraphTask& task) {
  return task.exec_info_.empty();
}

/// For a task that does not run its whole graph: whether `inputs=` names this accumulator.
inline bool accumulatesInto(const GraphTask& task, Node* accumulator) {
  const auto found = task.exec_info_.find(accumulator);
  return found != task.exec_info_.end() && found->second.needed_;
}

/// Compares addresses only, so `node` may be dead. Nodes of nested tasks do not count.
inline bool contains(const GraphTask& task, Node* node) {
  return task.nodes_in_graph_.contains(node) ||
         std::ranges::find(task.graph_roots_, node) != task.graph_roots_.end();
}

template <typename Visit>
void forEachNode(const GraphTask& task, Visit visit) {
  for (Node* root : task.graph_roots_) {
    if (!task.nodes_in_graph_.contains(root))
      visit(*root);
  }
  for (Node* node : task.nodes_in_graph_)
    visit(*node);
}

/// The leaf tensor whose `.grad` this node adds to, or null for any other node.
inline const c10::TensorImpl* accumulatedLeaf(const Node* node) {
  const auto* accumulator = dynamic_cast<const torch::autograd::AccumulateGrad*>(node);
  return accumulator ? accumulator->variable.unsafeGetTensorImpl() : nullptr;
}

/// `accumulator` must have an `accumulatedLeaf`.
inline const at::Tensor& leafOf(const Node& accumulator) {
  return dynamic_cast<const torch::autograd::AccumulateGrad&>(accumulator).variable;
}

/// For the backward of an embedding lookup, how many rows it adds to, counting repeats.
inline std::optional<uint32_t> rowsLookedUp(const Node& node) {
  if (node.num_inputs() != 1 || node.name() != "EmbeddingBackward0" ||
      node.input_metadata(0).is_nested_tensor())
    return std::nullopt;
  const c10::SymIntArrayRef shape = node.input_metadata(0).shape_as_dim_vector();
  int64_t rows = 1;
  for (size_t dim = 0; dim + 1 < shape.size(); ++dim)
    rows *= shape[dim].maybe_as_int().value_or(1);
  return std::min<int64_t>(rows, INT32_MAX);
}

inline bool isCast(const Node& node) {
  return node.name() == "ToCopyBackward0";
}

/// Autocast reuses such a node in every forward of its region.
inline bool isCastOfLeaf(const Node& node) {
  return node.num_outputs() == 1 && accumulatedLeaf(node.next_edge(0).function.get()) &&
         isCast(node);
}

/// Whether it passes its gradient on in another shape, with the elements in the same order.
inline bool isReshape(const Node& node) {
  const std::string name = node.name();
  return name == "ViewBackward0" || name == "UnsafeViewBackward0" ||
         name == "ReshapeAliasBackward0";
}

/// Whether a hook, `retain_grad` or the current task's caller would see the node's gradients.
inline bool isObserved(Node* node) {
  if (!node->pre_hooks().empty() || !node->tensor_pre_hooks().empty() ||
      !node->post_hooks().empty() || !node->retains_grad_hooks().empty())
    return true;
  const GraphTask* task = currentTask();
  if (!task) // The script has called a node itself.
    return true;
  const auto found = task->exec_info_.find(node);
  return found != task->exec_info_.end() && found->second.captures_;
}

/// The nodes that one thread created between two moments.
struct NodeRange {
  uint64_t thread = 0;
  uint64_t begin = 0;
  uint64_t end = 0;

  static NodeRange startingNow() {
    const uint64_t next = at::sequence_number::peek();
    return {at::RecordFunction::currentThreadId(), next, next};
  }
  /// The node that this thread created last.
  static NodeRange latest() {
    NodeRange range = startingNow();
    range.begin -= range.begin > 0 ? 1 : 0;
    return range;
  }
  void endNow() { end = at::sequence_number::peek(); }

  bool holds(uint64_t nodeThread, uint64_t sequence) const {
    return nodeThread == thread && begin <= sequence && sequence < end;
  }
  bool holds(const Node& node) const { return holds(node.thread_id(), node.sequence_nr()); }
};

} // namespace gradplan::engine
