#pragma once

#include "planner/ir/graph.h"
#include "planner/trace/clock.h"
#include "planner/trace/leak_finder.h"
#include "planner/trace/model.h"

#include <ATen/SequenceNumber.h>

namespace gradplan {

/// Records how one forward pass reads the trainable parameters. It watches the thread that
/// creates it, for as long as it lives, and must be destroyed on that thread.
class ForwardTracer {
public:
  explicit ForwardTracer(Clock clock = wallClock);
  ~ForwardTracer();
  ForwardTracer(const ForwardTracer&) = delete;
  ForwardTracer& operator=(const ForwardTracer&) = delete;

  /// With `previous`, older nodes are not walked, and are taken to reach what that one reaches.
  /// Otherwise a chain of forwards takes quadratic time.
  Forward build(const Model& model, at::TensorList outputs,
                const Forward* previous = nullptr) const;

  /// A memory budget has replaced a reentrant checkpoint on this thread.
  static void noteRewritten();

private:
  struct TracedCall {
    std::string name;
    bool detached = false;
    Leaves reads;
    /// That of its node.
    uint64_t sequence = 0;
  };

  void enter(const at::RecordFunction& call);
  void leave(const at::RecordFunction& call);

  Clock clock_;
  bool isRewritten_ = false;
  Microseconds begin_;
  uint64_t firstSequence_ = at::sequence_number::peek();
  Leaves reads_;
  Leaves noGradReads_;
  std::vector<TracedCall> calls_;
  LeakFinder leaks_;
  /// The outermost operator and custom function now running. What they call is their own affair.
  const at::RecordFunction* openOperator_ = nullptr;
  const at::RecordFunction* openCall_ = nullptr;
};

} // namespace gradplan
