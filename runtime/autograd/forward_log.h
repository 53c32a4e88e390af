#pragma once

#include "planner/ir/graph.h"
#include "planner/trace/engine.h"
#include "runtime/device/device_stopwatch.h"

#include <deque>

namespace gradplan {

/// A finished forward of the wrapper.
class LoggedForward {
public:
  LoggedForward(engine::NodeRange nodes, at::TensorList outputs, bool syncs);

  engine::NodeRange nodes;
  bool syncs;
  /// Empty unless it was traced.
  Forward trace;
  std::shared_ptr<DeviceStopwatch> time;

private:
  friend class ForwardLog;

  /// The graph of a forward may be freed at any time, so a node is known by address and number.
  struct Output {
    engine::Node* node;
    uint64_t sequence;
    /// Set for a leaf, whose node would otherwise not last until the loss is built.
    engine::NodePtr accumulator;
  };

  bool hasOutputIn(const engine::GraphTask& task) const;

  std::vector<Output> outputs_;
  /// A pass that is no round has used it, or a round has found it left over.
  bool isAccountedFor_ = false;
};

/// The forwards that no backward pass has used yet.
class ForwardLog {
public:
  bool empty() const { return forwards_.empty(); }
  void add(LoggedForward forward);
  /// The trace of the latest, if so many wait that they may be the time steps of a sequence.
  const Forward* endOfLongChain() const;

  /// Removes and returns those that feed this task, oldest first. A `thorough` search finds them
  /// all; another may stop once it has one that syncs.
  std::vector<LoggedForward> claim(const engine::GraphTask& task, bool thorough);

  /// Call for a task that claims nothing, as that of `autograd.grad`.
  void noteUse(const engine::GraphTask& task);
  /// How many syncing forwards no backward pass of any kind has used. Counts each only once.
  size_t takeLeftovers();

  /// Whether the task reaches the output of a forward that an earlier pass claimed and retained.
  bool revisits(const engine::GraphTask& task) const;

private:
  std::deque<LoggedForward> forwards_;
  std::deque<LoggedForward> retained_;
};

} // namespace gradplan
