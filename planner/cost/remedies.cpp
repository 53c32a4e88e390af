#include "planner/cost/remedies.h"

#include "planner/cost/memory_model.h"
#include "planner/cost/optimizers.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/MathExtras.h>

namespace gradplan {
namespace {

/// A change that frees less than this part of the peak is not worth a line.
constexpr int64_t kNotableShare = 20;

/// A block that is recomputed keeps its input, which is about this part of what it would save.
constexpr int64_t kBlockInputShare = 20;

/// The repeated blocks, which a budget would recompute, by the numbers in the parameters' names.
int64_t countBlocks(const Findings& findings) {
  int64_t count = 1;
  for (const Parameter& parameter : findings.parameters) {
    for (const llvm::StringRef part : llvm::split(parameter.name, '.')) {
      if (uint16_t index = 0; llvm::to_integer(part, index, 10))
        count = std::max<int64_t>(count, index + 1);
    }
  }
  return count;
}

class Adviser {
public:
  Adviser(const Schedule& schedule, const MemoryUse& use, const StepPrediction& step,
          const JobPrediction& predicted)
      : schedule_(schedule), findings_(schedule.findings), use_(use), step_(step),
        predicted_(predicted), peak_(predicted.peak.parts), room_(largestPeak(use.job.device)),
        largestBatch_(guessLargestBatch(use.job, predicted)), trained_(trainedBytes(findings_)) {}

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
    offerABudget();
    const int64_t state = peak_.weights + peak_.optimizer + trained_;
    if (state <= room_) {
      shrinkTheStep();
      tryTraining(RemedyKind::GradientViews, [](Training& t) { t.gradientViews = true; });
    } else if (remedies_.empty()) {
      shard();
    }
    shrinkTheState();
    return remedies_;
  }

private:
  /// The least that a memory budget could bring the step to. Only a trace under one would be exact.
  JobPrediction guessUnderABudget() const {
    const int64_t ranks = schedule_.program.sharding ? 1 : findings_.link.value_or(Link()).ranks;
    const int64_t blocks = findings_.segments.empty() ? countBlocks(findings_) : 1;
    JobPrediction guess;
    for (const auto& [sample, point] : llvm::zip(use_.samples, predicted_.curve)) {
      MemoryParts parts{.weights = peak_.weights,
                        .gradients = sample.gradients,
                        .optimizer = peak_.optimizer / ranks,
                        .activations = sample.activations,
                        .temporaries = point.parts.temporaries};
      if (sample.site.stage == Stage::Update) {
        parts.temporaries /= ranks;
      } else if (sample.site.isInLoss() && !use_.hasChunkedLoss) {
        // Of the log-softmax and its two gradients, there remain the logits and their gradient.
        parts.activations -= std::min(parts.activations, sample.temporaries / 2);
        parts.temporaries -= sample.temporaries / 2;
      }
      if (blocks > 1)
        parts.activations = (parts.activations / blocks) + (parts.activations / kBlockInputShare);
      guess.curve.push_back({sample.site, sample.at, parts});
      if (parts.total() > guess.peak.parts.total())
        guess.peak = guess.curve.back();
    }
    return guess;
  }

  void offerABudget() {
    if (const std::optional<BudgetPlan>& budget = schedule_.program.budget;
        budget && budget->bytes <= room_)
      return;
    const JobPrediction guess = guessUnderABudget();
    if (guess.peak.parts.total() <= room_)
      remedies_.push_back({.kind = RemedyKind::BudgetToFit, .bytes = guess.peak.parts.total()});
    else if (const int64_t batch = guessLargestBatch(use_.job, guess); batch > largestBatch_)
      remedies_.push_back({.kind = RemedyKind::BudgetToFit, .count = batch});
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
  void shard() {
    int64_t stepBytes = 0;
    for (const MemorySample& sample : use_.samples)
      stepBytes = std::max(stepBytes, sample.activations + sample.temporaries);
    const int64_t left = std::max<int64_t>(room_ - std::min(stepBytes, room_ / 2), 1);
    const int64_t replicated = peak_.weights + trained_;
    const int64_t state =
        optimizerCost(use_.job.training.optimizer, use_.job.device, findings_, std::nullopt).state;
    const auto shares = [](int64_t bytes, int64_t each) {
      return static_cast<int64_t>(llvm::divideCeil(bytes, each));
    };
    if (replicated < left)
      remedies_.push_back({RemedyKind::ShardOptimizer, state, shares(state, left - replicated)});
    else
      remedies_.push_back(
          {RemedyKind::Shard, replicated + state, shares(replicated + state, left)});
    if (stepBytes > room_ / 2)
      shrinkTheStep();
  }

  void shrinkTheStep() {
    if (findings_.segments.empty())
      offer(RemedyKind::Checkpoints, peak_.activations);
    if (largestBatch_ > 0)
      remedies_.push_back({.kind = RemedyKind::SmallerBatch, .count = largestBatch_});
    if (predicted_.peak.site.isInLoss() && !use_.hasChunkedLoss)
      offer(RemedyKind::ChunkedLoss, peak_.temporaries);
  }

  void shrinkTheState() {
    tryTraining(RemedyKind::EightBitOptimizer,
                [](Training& t) { t.optimizer = Optimizer::EightBitAdamW; });
    if (2 * trained_ > peak_.weights)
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
  int64_t trained_;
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
