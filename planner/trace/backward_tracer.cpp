#include "planner/trace/backward_tracer.h"

#include <llvm/ADT/STLExtras.h>

#include <mutex>
#include <pthread.h>

namespace gradplan {
namespace {

// RecordFunction takes plain function pointers, and calls them on all threads. Some of those hold
// the GIL, so nothing under this lock may need it.
std::mutex recordingMutex;
BackwardTracer* recording = nullptr;

void forgetParentsRecording() {
  std::construct_at(&recordingMutex);
  recording = nullptr;
}

/// The task in which this thread is running a recomputed operator, whose own calls do not count.
thread_local const engine::GraphTask* operatorOpenIn = nullptr;

} // namespace

struct BackwardTracer::RecomputedOperator : at::ObserverContext {
  const engine::GraphTask* outer = std::exchange(operatorOpenIn, engine::currentTask());
};

BackwardTracer::BackwardTracer(Clock clock) : clock_(std::move(clock)), begin_(clock_()) {
  [[maybe_unused]] static const int once = pthread_atfork(nullptr, nullptr, forgetParentsRecording);
  {
    const std::scoped_lock lock(recordingMutex);
    TORCH_INTERNAL_ASSERT(!recording, "another backward pass is being traced");
    recording = this;
  }
  withCurrentNode([](BackwardTracer&, TracedNode&) {});
  callback_ = at::addGlobalCallback(
      at::RecordFunctionCallback(onStart, onEnd)
          .needsInputs(true)
          .needsOutputs(true)
          .scopes({at::RecordScope::FUNCTION, at::RecordScope::BACKWARD_FUNCTION}));
}

void BackwardTracer::stop() {
  const std::scoped_lock lock(recordingMutex);
  if (recording != this)
    return;
  recording = nullptr;
  at::removeCallback(callback_);
  duration_ = now();
}

void BackwardTracer::noteCollective(std::string name) {
  withCurrentNode([&](BackwardTracer& tracer, TracedNode& node) {
    node.collectives.emplace_back(tracer.now(), std::move(name));
  });
}

std::unique_ptr<at::ObserverContext> BackwardTracer::onStart(const at::RecordFunction& call) {
  std::unique_ptr<at::ObserverContext> context;
  withCurrentNode(
      [&](BackwardTracer& tracer, TracedNode& node) { context = tracer.enter(call, node); });
  return context;
}

std::unique_ptr<at::ObserverContext> BackwardTracer::enter(const at::RecordFunction& call,
                                                           TracedNode& node) const {
  if (!call.operator_name())
    return nullptr;
  const bool isInner = operatorOpenIn == engine::currentTask();
  // A custom function in the recompute turns both modes off, and the node's own work only one.
  if (!isInner && !c10::GradMode::is_enabled() && !engine::isInCustomForward()) {
    node.activations.weigh(/*holdsOutput=*/false);
    return nullptr;
  }
  if (!isInner && c10::GradMode::is_enabled()) {
    if (node.recomputedOperators++ == 0)
      node.recomputeStart = now();
    collectLeaves(call, node.recomputeReads);
    collectConstants(call, node.recomputeConstants);
  }
  if (!isInner)
    node.activations.noteInputs(call);
  node.activations.noteWrites(call);
  return std::make_unique<RecomputedOperator>();
}

void BackwardTracer::onEnd(const at::RecordFunction& call, at::ObserverContext* context) {
  if (!context)
    return;
  operatorOpenIn = static_cast<RecomputedOperator*>(context)->outer;
  withCurrentNode([&](BackwardTracer& tracer, TracedNode& node) {
    node.recomputeTime = tracer.now() - node.recomputeStart;
    node.activations.noteOutputs(call);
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
  std::unique_lock lock(recordingMutex);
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

/// Turns the records into ops, as one model sees them.
class BackwardTracer::Builder {
public:
  Builder(const Model& model, llvm::ArrayRef<engine::NodeRange> forwards)
      : model_(model), forwards_(forwards) {}

  std::vector<Op> build(const TracedTask& task) const {
    std::vector<Op> ops;
    for (const TracedNode* node : task.nodes) {
      std::vector<Op> body = buildBody(*node);
      const auto parameter = model_.find(node->accumulates);
      // A hook on a parameter can issue collectives, which need a node to stand in.
      if (!parameter || !body.empty())
        ops.push_back({Node{node->name, forwardOf(*node), model_.findAll(node->feeds), node->rows},
                       node->start, std::move(body)});
      if (parameter) {
        const at::Tensor& gradient = model_.tensor(*parameter).grad();
        ops.push_back(
            {Accumulate{*parameter, gradient.defined() && gradient.is_sparse()}, node->start});
      }
    }
    return ops;
  }

private:
  std::vector<Op> buildBody(const TracedNode& node) const {
    std::vector<Op> body;
    if (node.recomputedOperators > 0) {
      const ParameterIds reads = model_.findAll(node.recomputeReads.getArrayRef());
      ParameterIds withFrozen = model_.findAll(node.recomputeConstants.getArrayRef());
      llvm::append_range(withFrozen, reads);
      body.push_back(
          {Recompute{node.recomputedOperators, node.recomputeTime, reads, node.activations.bytes(),
                     model_.commonOwner(withFrozen), node.activations.changesState()},
           node.recomputeStart});
    }
    for (const auto& [start, name] : node.collectives)
      body.push_back({Collective{name}, start});
    for (const TracedTask* task : node.tasks)
      body.push_back({Task{}, task->start, build(*task)});
    llvm::stable_sort(body, [](const Op& a, const Op& b) { return a.start < b.start; });
    return body;
  }

  std::optional<uint32_t> forwardOf(const TracedNode& node) const {
    for (uint32_t i = 0; i < forwards_.size(); ++i) {
      if (forwards_[i].holds(node.thread, node.sequence))
        return i;
    }
    return std::nullopt;
  }

  const Model& model_;
  llvm::ArrayRef<engine::NodeRange> forwards_;
};

void BackwardTracer::build(const Model& model, llvm::ArrayRef<engine::NodeRange> forwards,
                           Graph& graph) const {
  if (!tasks_.empty())
    graph.backward = Builder(model, forwards).build(tasks_.begin()->second);
  graph.duration = duration_;
}

} // namespace gradplan
