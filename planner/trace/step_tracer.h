#pragma once

#include "planner/trace/backward_tracer.h"
#include "planner/trace/forward_tracer.h"
#include "planner/trace/profile/profiler.h"

namespace gradplan {

/// Traces a step that no wrapper takes part in, with a profile. Its times count kernels, until it
/// is priced.
///
/// Create it, run the step on this thread while marking the model's forwards, and take the graph.
/// That is of the last backward pass to reach a parameter. At most one may exist at a time.
class StepTracer {
public:
  /// The other arguments are the `Profiler`'s.
  StepTracer(Model model, at::TensorList buffers, bool asCpu);

  /// The inputs tell the size of the batch.
  void beginForward(at::TensorList inputs);
  void endForward(at::TensorList outputs);

  Profiler& profiler() { return profiler_; }

  bool ranOnCpu() const { return model_.device().is_cpu(); }
  size_t passes() const { return passes_; }
  bool awaitsBackward() const { return awaitsBackward_; }

  /// Has no backward if no pass reached a parameter, and throws if there was no forward either.
  Graph graph();

private:
  /// A graph on several devices runs on several of the engine's threads. They can need the GIL
  /// under its lock, so nobody may ask for that while holding the GIL.
  using Active = ActiveTracer<StepTracer>;

  struct MarkedForward {
    engine::NodeRange nodes;
    uint32_t firstKernel = 0;
    Forward trace;
  };

  static std::unique_ptr<at::ObserverContext> onBackwardNode(const at::RecordFunction& call);
  void beginPass(const engine::GraphTask& task);
  void endPass(Graph graph, llvm::ArrayRef<engine::NodeRange> forwards);
  void countBatch(at::TensorList inputs);
  void addProfile(Graph& graph, uint32_t backwardAt);

  Model model_;
  Profiler profiler_;
  Clock clock_ = std::bind_front(&Profiler::kernels, &profiler_);
  BatchSize batch_;
  int openForwards_ = 0;
  std::optional<ForwardTracer> forwardTracer_;
  std::vector<MarkedForward> forwards_;
  std::optional<uint64_t> pass_;
  uint32_t passAt_ = 0;
  std::optional<BackwardTracer> backwardTracer_;
  std::optional<Graph> graph_;
  size_t passes_ = 0;
  bool awaitsBackward_ = false;
  Active active_{*this, "step"};
};

} // namespace gradplan
