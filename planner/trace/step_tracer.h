#pragma once

#include "planner/trace/backward_tracer.h"
#include "planner/trace/forward_tracer.h"

#include <mutex>

namespace gradplan {

/// Traces a step that no wrapper takes part in, with times estimated from shapes.
///
/// Create it, run the step on this thread while marking the model's forwards, and take the graph.
/// That is of the last backward pass to reach a parameter. At most one may exist at a time.
class StepTracer {
public:
  StepTracer(Model model, double flopsPerSecond);
  ~StepTracer();
  StepTracer(const StepTracer&) = delete;
  StepTracer& operator=(const StepTracer&) = delete;

  void beginForward();
  void endForward(at::TensorList outputs);

  size_t passes() const { return passes_; }
  bool awaitsBackward() const { return awaitsBackward_; }

  /// Has no backward if no pass reached a parameter, and throws if there was no forward either.
  Graph graph() const;

private:
  struct MarkedForward {
    engine::NodeRange nodes;
    Forward trace;
  };

  static std::unique_ptr<at::ObserverContext> onBackwardNode(const at::RecordFunction& call);
  void beginPass(const engine::GraphTask& task);
  void endPass(Graph graph, llvm::ArrayRef<engine::NodeRange> forwards);
  Clock clock() const;

  Model model_;
  ShapeClock clock_;
  at::CallbackHandle watch_;
  int openForwards_ = 0;
  std::optional<ForwardTracer> forwardTracer_;
  std::vector<MarkedForward> forwards_;
  std::optional<uint64_t> pass_;
  std::optional<BackwardTracer> backwardTracer_;
  std::optional<Graph> graph_;
  size_t passes_ = 0;
  bool awaitsBackward_ = false;
};

} // namespace gradplan
