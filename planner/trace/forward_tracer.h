#pragma once

#include "planner/ir/graph.h"
#include "planner/trace/model.h"

#include <chrono>

namespace gradplan {

/// Records how one forward pass reads the trainable parameters. It watches the thread that
/// creates it, for as long as it lives, and must be destroyed on that thread.
class ForwardTracer {
public:
  ForwardTracer();
  ~ForwardTracer();
  ForwardTracer(const ForwardTracer&) = delete;
  ForwardTracer& operator=(const ForwardTracer&) = delete;

  Forward build(const Model& model) const;

private:
  struct TracedCall {
    std::string name;
    bool detached = false;
    Leaves reads;
  };

  static std::unique_ptr<at::ObserverContext> onStart(const at::RecordFunction& call);
  static void onEnd(const at::RecordFunction& call, at::ObserverContext* context);
  void enter(const at::RecordFunction& call);
  void leave(const at::RecordFunction& call);

  std::chrono::steady_clock::time_point begin_ = std::chrono::steady_clock::now();
  Leaves reads_;
  Leaves noGradReads_;
  std::vector<TracedCall> calls_;
  /// The outermost operator and custom function now running. What they call is their own affair.
  const at::RecordFunction* openOperator_ = nullptr;
  const at::RecordFunction* openCall_ = nullptr;
};

} // namespace gradplan
