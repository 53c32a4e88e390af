#include "planner/trace/backward_tracer.h"

#include <llvm/ADT/STLExtras.h>

namespace gradplan {
namespace {

/// The task in which this thread is running a recomputed operator, whose own calls do not count.
thread_local const engine::GraphTask* operatorOpenIn = nullptr;

struct RecomputedOperator : at::ObserverContext {
  const engine::GraphTask* outer = std::exchange(operatorOpenIn, engine::currentTask());
};

} // namespace

BackwardTracer::BackwardTracer(Clock clock) : clock_(std::move(clock)), begin_(clock_()) {
  withCurrentNode([](BackwardTracer&, TracedNode&) {});
  active_.listen(at::RecordFunctionCallback(onStart, onEnd)
                     .needsInputs(true)
                     .needsOutputs(true)
                     .scopes({at::RecordScope::FUNCTION, at::RecordScope::BACKWARD_FUNCTION}));
}

void BackwardTracer::stop() {
  if (active_.stop())
    duration_ = now();
}

void BackwardTracer::noteCollective(std::string name) {
  withCurrentNode([&](BackwardTracer& tracer, TracedNode& node) {
    node.collectives.emplace_back(tracer.now(), std::move(name));
  });
}

std::unique_ptr<at::ObserverContext> BackwardTracer::onStart(const at::RecordFunction& call) {
  bool isRecomputed = false;
  withCurrentNode([&](BackwardTracer& tracer, TracedNode& node) {
    isRecomputed = call.operator_name() && tracer.enter(call, node);
  });
  return isRecomputed ? std::make_unique<RecomputedOperator>() : nullptr;
}

bool BackwardTracer::enter(const at::RecordFunction& call, TracedNode& node) const {
  const bool isInner = operatorOpenIn == engine::currentTask();
  // A custom function in the recompute turns both modes off, and the node's own work only one.
  if (!isInner && !c10::GradMode::is_enabled() && !engine::isInCustomForward()) {
    node.activations.weigh(/*holdsOutput=*/false);
    return false;
  }
  if (!isInner && c10::GradMode::is_enabled()) {
    if (node.recomputedOperators++ == 0)
      node.recomputeStart = now();
    collectLeaves(call, node.recomputeReads);
    collectConstants(call, node.recomputeConstants);
  }
  if (!isInner)
    node.activations.note(inputsOf(call), /*isNew=*/false);
  node.activations.noteWrites(call);
  return true;
}

void BackwardTracer::onEnd(const at::RecordFunction& call, at::ObserverContext* context) {
  if (!context)
    return;
  operatorOpenIn = static_cast<RecomputedOperator*>(context)->outer;
  withCurrentNode([&](BackwardTracer& tracer, TracedNode& node) {
    node.recomputeTime = tracer.now() - node.recomputeStart;
    node.activations.note(call.outputs(), /*isNew=*/true);
  });
}

BackwardTracer::TracedNode BackwardTracer::describe(const engine::Node& node) {
  TracedNode traced{.name = node.name(),
                    .thread = node.thread_id(),
                    .sequence = node.sequence_nr(),
                    .accumulates = engine::accumulatedLeaf(&node),
                    .rows = engine::rowsLookedUp(node)};
  for (const torch::autograd::Edge& edge : node.next_edges()) {
    if (const Leaf leaf = engine::accumulatedLeaf(edge.function.get()))
      traced.feeds.push_back(leaf);
  }
  return traced;
}

void BackwardTracer::withCurrentNode(llvm::function_ref<void(BackwardTracer&, TracedNode&)> use) {
  const engine::GraphTask* task = engine::currentTask();
  const engine::NodePtr node = task ? torch::autograd::get_current_node() : nullptr;
  // While a nested task winds up, the engine still names the node around it.
  if (!node || engine::isOver(*task))
    return;
  std::unique_lock lock(Active::mutex);
  BackwardTracer* const& recording = Active::current;
  const auto findTask = [&] { return recording ? recording->enterTask(*task) : nullptr; };
  TracedTask* tracedTask = findTask();
  if (!tracedTask)
    return;

  TracedNode* traced = tracedTask->byAddress.lookup(node.get());
  if (!traced) {
    lock.unlock(); // The name of a Python function takes the GIL.
    TracedNode described = describe(*node);
    lock.lock();
    tracedTask = findTask();
    if (!tracedTask)
      return;
    described.start = recording->now();
    traced = &recording->nodes_.emplace_back(std::move(described));
    tracedTask->byAddress[node.get()] = traced;
    tracedTask->nodes.push_back(traced);
  }
  std::vector<TracedNode*>& latest = recording->latestAtDepth_;
  const size_t depth = engine::depthOf(*task);
  latest.resize(std::max(latest.size(), depth + 1));
  latest[depth] = traced;
  use(*recording, *traced);
}

BackwardTracer::TracedTask* BackwardTracer::enterTask(const engine::GraphTask& task) {
  if (const auto known = tasks_.find(engine::idOf(task)); known != tasks_.end())
    return &known->second;
  const size_t depth = engine::depthOf(task);
  const bool isUnrelated =
      depth == 0 ? !tasks_.empty()
                 : depth > latestAtDepth_.size() || engine::idOf(task) < tasks_.begin()->first;
  if (isUnrelated)
    return nullptr;
  TracedTask& traced = tasks_[engine::idOf(task)];
  traced.start = now();
  if (depth > 0) {
    latestAtDepth_[depth - 1]->tasks.push_back(&traced);
    latestAtDepth_[depth - 1]->activations.weigh(/*holdsOutput=*/true);
  }
  return &traced;
}

std::vector<Op> BackwardTracer::TracedTask::ops(const Model& model,
                                                llvm::ArrayRef<engine::NodeRange> forwards) const {
  std::vector<Op> ops;
  for (const TracedNode* node : nodes) {
    std::vector<Op> body = node->body(model, forwards);
    const auto parameter = model.find(node->accumulates);
    std::optional<uint32_t> forward;
    for (uint32_t i = 0; i < forwards.size() && !forward; ++i) {
      if (forwards[i].holds(node->thread, node->sequence))
        forward = i;
    }
    // A hook on a parameter can issue collectives, which need a node to stand in.
    if (!parameter || !body.empty())
      ops.push_back({Node{node->name, forward, model.findAll(node->feeds), node->rows}, node->start,
                     std::move(body)});
    if (parameter) {
      const at::Tensor& gradient = model.tensor(*parameter).grad();
      ops.push_back(
          {Accumulate{*parameter, gradient.defined() && gradient.is_sparse()}, node->start});
    }
  }
  return ops;
}

std::vector<Op> BackwardTracer::TracedNode::body(const Model& model,
                                                 llvm::ArrayRef<engine::NodeRange> forwards) const {
  std::vector<Op> body;
  if (recomputedOperators > 0) {
    const ParameterIds reads = model.findAll(recomputeReads.getArrayRef());
    ParameterIds withFrozen = model.findAll(recomputeConstants.getArrayRef());
    llvm::append_range(withFrozen, reads);
    body.push_back({Recompute{recomputedOperators, recomputeTime, reads, activations.bytes(),
                              model.commonOwner(withFrozen), activations.changesState()},
                    recomputeStart});
  }
  for (const auto& [time, collective] : collectives)
    body.push_back({Collective{collective}, time});
  for (const TracedTask* task : tasks)
    body.push_back({Task{}, task->start, task->ops(model, forwards)});
  llvm::stable_sort(body, [](const Op& a, const Op& b) { return a.start < b.start; });
  return body;
}

void BackwardTracer::build(const Model& model, llvm::ArrayRef<engine::NodeRange> forwards,
                           Graph& graph) const {
  if (!tasks_.empty())
    graph.backward = tasks_.begin()->second.ops(model, forwards);
  graph.duration = duration_;
}

} // namespace gradplan
