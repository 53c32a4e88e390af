#pragma once

#include "planner/ir/graph.h"
#include "planner/trace/activations.h"
#include "planner/trace/active_tracer.h"
#include "planner/trace/clock.h"
#include "planner/trace/engine.h"
#include "planner/trace/model.h"

#include <deque>
#include <map>

namespace gradplan {

/// Records one outermost backward pass, with every task nested in it, on any thread.
///
/// Create it inside the pass's first node. At most one may be recording at a time.
class BackwardTracer {
public:
  explicit BackwardTracer(Clock clock = wallClock);

  /// Call from the thread that is about to issue the model's collective.
  static void noteCollective(std::string name);

  void stop();

  /// Sets the graph's backward and duration. `forwards` has the nodes of each of its forwards.
  void build(const Model& model, llvm::ArrayRef<engine::NodeRange> forwards, Graph& graph) const;

private:
  /// Some threads hold the GIL when they take its lock, so nothing under that may need the GIL.
  using Active = ActiveTracer<BackwardTracer>;
  struct TracedNode;

  struct TracedTask {
    /// As one model sees them.
    std::vector<Op> ops(const Model& model, llvm::ArrayRef<engine::NodeRange> forwards) const;

    Microseconds start = 0;
    std::vector<TracedNode*> nodes;
    llvm::DenseMap<const engine::Node*, TracedNode*> byAddress;
  };

  struct TracedNode {
    std::vector<Op> body(const Model& model, llvm::ArrayRef<engine::NodeRange> forwards) const;

    std::string name;
    Microseconds start = 0;
    uint64_t thread = 0;
    uint64_t sequence = 0;
    Leaf accumulates = nullptr;
    std::optional<uint32_t> rows;
    llvm::SmallVector<Leaf, 2> feeds;

    uint32_t recomputedOperators = 0;
    Microseconds recomputeStart = 0;
    Microseconds recomputeTime = 0;
    Leaves recomputeReads;
    Leaves recomputeConstants;
    Activations activations;

    std::vector<std::pair<Microseconds, std::string>> collectives;
    std::vector<const TracedTask*> tasks;
  };

  static std::unique_ptr<at::ObserverContext> onStart(const at::RecordFunction& call);
  static void onEnd(const at::RecordFunction& call, at::ObserverContext* context);
  /// Returns whether the operator is part of a recompute.
  bool enter(const at::RecordFunction& call, TracedNode& node) const;

  /// Calls `use` under the lock with the record of the node that this thread is running, if that
  /// is part of the pass being recorded. `use` must not need the GIL.
  static void withCurrentNode(llvm::function_ref<void(BackwardTracer&, TracedNode&)> use);
  static TracedNode describe(const engine::Node& node);
  TracedTask* enterTask(const engine::GraphTask& task);
  Microseconds now() const { return clock_() - begin_; }

  Clock clock_;
  Microseconds begin_;
  Microseconds duration_ = 0;
  /// By the engine's task id, so the outermost is first.
  std::map<uint64_t, TracedTask> tasks_;
  std::deque<TracedNode> nodes_;
  /// The latest node at each depth. A new task hangs from the one above it, even on another thread.
  std::vector<TracedNode*> latestAtDepth_;
  Active active_{*this, "backward pass"};
};

} // namespace gradplan
