#pragma once

#include "gradplan/data_parallel.h"

// Graphs that are made ahead of time, with no ranks. Their times are estimated from shapes.

namespace gradplan {

class StepTracer;

/// About what a data-centre GPU sustains in half precision.
inline constexpr double kUsualFlopsPerSecond = 150e12;

/// Watches one step on this thread, for as long as it lives. At most one may exist at a time.
class GRADPLAN_API StepTrace {
public:
  /// The parameters may be on the meta device.
  explicit StepTrace(const NamedTensors& parameters, double flopsPerSecond = kUsualFlopsPerSecond);
  ~StepTrace();
  StepTrace(const StepTrace&) = delete;
  StepTrace& operator=(const StepTrace&) = delete;

  /// Call these around each call of the model.
  void beginForward();
  void endForward(at::TensorList outputs);

  /// How many backward passes have reached a parameter, and whether a forward has run since.
  size_t passes() const;
  bool awaitsBackward() const;

  /// The text of the graph of the last backward pass to reach a parameter.
  std::string graph(const std::vector<std::string>& assumptions = {}) const;

  /// Stops watching, as the destructor does. Other calls then throw.
  void close();

private:
  StepTracer& tracer() const;

  std::unique_ptr<StepTracer> tracer_;
  double flopsPerSecond_;
};

struct ArchiveStep {
  /// Such as `f32[4,16]`. Without any, one is guessed from the first layer, `batch` and `length`.
  std::vector<std::string> inputs;
  int64_t batch = 4;
  int64_t length = 512;
  /// As for `CheckpointedScript`.
  std::vector<std::string> checkpoints;
  int forwards = 1;
  double flopsPerSecond = kUsualFlopsPerSecond;
};

/// Runs a TorchScript archive on zeros, with a loss over all its outputs. Returns a graph's text.
GRADPLAN_API std::string traceArchive(const std::string& path, const ArchiveStep& step);

} // namespace gradplan
