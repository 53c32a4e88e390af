#include "planner/cost/remedies.h"

#include "planner/cost/memory_model.h"
#include "planner/cost/optimizers.h"

#include <llvm/Support/MathExtras.h>

namespace gradplan {
namespace {

/// A change that frees less than this part of the peak is not worth a line.
constexpr int64_t kNotableShare = 20;

class Adviser {
public:
  Adviser(const Schedule& schedule, const MemoryUse& use, const StepPrediction& step,
          const JobPrediction& predicted)
      : schedule_(schedule), findings_(schedule.findings), use_(use), step_(step),
        predicted_(predicted), peak_(predicted.peak.parts), room_(largestPeak(use.job.device)),
        largestBatch_(guessLargestBatch(use.job, predicted)) {}

  std::vector<Remedy> forSpareMemory() {
    int64_t saved = 0;
    Microseconds recompute = 0;
    for (const Segment& segment : findings_.segments) {
      saved = std::min(saved + segment.savedBytes, kMaxBytes);
      recompute = std::min(recompute + segment.recompute, kMaxTime);
    }
    if (schedule_.program.budget) // It has spent the spare memory already.
      return remedies_;
    if (recompute > 0 && peak_.total() + saved <= room_)
      remedies_.push_back({.kind = RemedyKind::NoCheckpoints, .bytes = saved, .time = recompute});
    else if (recompute > 0 && room_ - peak_.total() > saved / kNotableShare)
      remedies_.push_back({.kind = RemedyKind::MemoryBudget, .bytes = room_ - peak_.total()});
    if (use_.job.batch.samples > 0 && largestBatch_ / 2 >= use_.job.batch.samples)
      remedies_.push_back({.kind = RemedyKind::LargerBatch, .count = largestBatch_});
    return remedies_;
  }

  std::vector<Remedy> forTooLittleMemory() {
    const MemoryParts& update = predicted_.curve.back().parts;
    const int64_t state = update.weights + update.optimizer + trainedBytes();
    if (state > room_) {
      shard(state);
    } else {
      shrinkTheStep();
      tryTraining(RemedyKind::GradientViews, [](Training& t) { t.gradientViews = true; });
    }
    shrinkTheState();
    return remedies_;
  }

private:
  int64_t trainedBytes() const {
    int64_t bytes = 0;
    for (const Completion& completion : findings_.completions)
      bytes += findings_.parameters[completion.parameter].bytes();
    return bytes;
  }

  void offer(RemedyKind kind, int64_t bytes) {
    if (bytes > peak_.total() / kNotableShare)
      remedies_.push_back({.kind = kind, .bytes = bytes});
  }

  void tryTraining(RemedyKind kind, llvm::function_ref<void(Training&)> change) {
    MemoryUse changed = use_;
    change(changed.job.training);
    offer(kind, peak_.total() - predictJob(schedule_, changed, step_).peak.parts.total());
  }

  /// A step that takes more than half of the device must shrink as well.
  void shard(int64_t state) {
    int64_t stepBytes = 0;
    for (const MemorySample& sample : use_.samples)
      stepBytes = std::max(stepBytes, sample.activations + sample.temporaries);
    const int64_t left = std::max<int64_t>(room_ - std::min(stepBytes, room_ / 2), 1);
    remedies_.push_back({.kind = RemedyKind::Shard,
                         .bytes = state,
                         .count = static_cast<int64_t>(llvm::divideCeil(state, left))});
    if (stepBytes > room_ / 2)
      shrinkTheStep();
  }

  void shrinkTheStep() {
    if (findings_.segments.empty())
      offer(RemedyKind::Checkpoints, peak_.activations);
    if (largestBatch_ > 0)
      remedies_.push_back({.kind = RemedyKind::SmallerBatch, .count = largestBatch_});
    const llvm::StringRef name = predicted_.peak.site.name;
    if (name.contains("log_softmax") || name.contains("nll_loss"))
      offer(RemedyKind::ChunkedLoss, peak_.temporaries);
  }

  void shrinkTheState() {
    tryTraining(RemedyKind::EightBitOptimizer,
                [](Training& t) { t.optimizer = Optimizer::EightBitAdamW; });
    if (2 * trainedBytes() > peak_.weights)
      offer(RemedyKind::Adapters, peak_.gradients + peak_.buckets + peak_.optimizer);
    int64_t quantizable = 0;
    for (const Parameter& parameter : findings_.parameters) {
      if (parameter.frozen && parameter.dtype != DType::Opaque && parameter.shape.size() == 2)
        quantizable += parameter.bytes() - (parameter.elements() / 2);
    }
    if (2 * quantizable > peak_.weights)
      offer(RemedyKind::Quantize, quantizable);
  }

  const Schedule& schedule_;
  const Findings& findings_;
  const MemoryUse& use_;
  const StepPrediction& step_;
  const JobPrediction& predicted_;
  const MemoryParts& peak_;
  int64_t room_;
  int64_t largestBatch_;
  std::vector<Remedy> remedies_;
};

} // namespace

int64_t guessLargestBatch(const Job& job, const JobPrediction& predicted) {
  const int64_t room = largestPeak(job.device);
  double factor = INT32_MAX;
  for (const auto& [site, at, parts] : predicted.curve) {
    const int64_t growing = site.stage == Stage::Update ? 0 : parts.activations + parts.temporaries;
    const int64_t left = room - (parts.total() - growing);
    if (left < 0)
      return 0;
    if (growing > 0)
      factor = std::min(factor, static_cast<double>(left) / static_cast<double>(growing));
  }
  return static_cast<int64_t>(
      std::min(factor * static_cast<double>(job.batch.samples), double{INT32_MAX}));
}

std::vector<Remedy> findRemedies(const Schedule& schedule, const MemoryUse& use,
                                 const StepPrediction& step, const JobPrediction& predicted) {
  if (!predicted.fits)
    return {};
  Adviser adviser(schedule, use, step, predicted);
  return *predicted.fits ? adviser.forSpareMemory() : adviser.forTooLittleMemory();
}

} // namespace gradplan
