#include "planner/cost/memory_model.h"

#include "planner/cost/devices.h"
#include "planner/cost/eviction_sweep.h"
#include "planner/cost/optimizers.h"

#include <llvm/Support/MathExtras.h>

#include <cmath>
#include <map>

namespace gradplan {
namespace {

/// What a GPU must hold beyond a peak of its tensors: the driver's and the libraries' own memory,
/// and blocks that the allocator has reserved and cannot use.
constexpr int64_t kFixedMargin = int64_t{1} << 30;
constexpr int64_t kMarginPercent = 5;

/// What the program's buckets take over a step.
class BucketMemory {
public:
  BucketMemory(const Schedule& schedule, const StepPrediction& step)
      : isLazy_(schedule.program.hasLazyBuckets), transfers_(step.buckets) {
    const auto& [findings, program] = schedule;
    for (const Bucket& bucket : program.buckets) {
      taken_.push_back(taken_.back() + bucketMemory(findings, program, bucket));
      moved_.push_back(moved_.back());
      // A tied table that is split stays the trainer's.
      for (const ParameterId id : bucket.parameters())
        moved_.back() += program.splits(id) ? 0 : findings.parameters[id].bytes();
    }
  }

  /// At some time in backward. Once lazy buckets have begun to go, the next is being filled.
  int64_t taken(Microseconds time) const {
    const size_t count = launched(time);
    return isLazy_ ? taken_[std::min(count > 0 ? count + 1 : 0, transfers_.size())] : taken_.back();
  }

  /// With gradient views, the gradients that are in their buckets by then.
  int64_t moved(Microseconds time) const { return moved_[launched(time)]; }

  /// The last lazy bucket and its gradients exist together for a moment, as backward ends.
  int64_t overlapAtEnd() const {
    return isLazy_ && moved_.size() > 1 ? moved_.back() - moved_.rbegin()[1] : 0;
  }

private:
  size_t launched(Microseconds time) const {
    return llvm::find_if(transfers_, [&](const Transfer& t) { return t.readyAt > time; }) -
           transfers_.begin();
  }

  bool isLazy_;
  llvm::ArrayRef<Transfer> transfers_;
  /// Sums over the first n buckets.
  std::vector<int64_t> taken_{0};
  std::vector<int64_t> moved_{0};
};

/// The buffers of late all-reduces come before the optimizer's step, and a broadcast's after it.
int64_t smallBuffers(const Findings& findings, const StepPrediction& step) {
  const int64_t size = smallBufferBytes(trainedBytes(findings));
  return std::max(std::min(kBuffersInFlight * size, step.late.bytes),
                  std::min(size, step.broadcasts.bytes));
}

/// Its segments take no more evictions than the program's budget has chosen.
EvictionSweep sweepUnder(const Schedule& schedule, const MemoryUse& use) {
  std::map<uint32_t, CheckpointChoice> choices;
  for (const CheckpointChoice& choice : schedule.program.budget.value_or(BudgetPlan()).choices) {
    if (choice.reason <= CheckpointReason::Rerun)
      choices[choice.segment] = choice;
  }
  EvictionSweep sweep(schedule.findings, use);
  std::erase_if(sweep.holders, [&](auto& holder) { return !choices.contains(holder.segment); });
  for (EvictionSweep::Holder& holder : sweep.holders)
    holder.allowed -= choices[holder.segment].spared(holder.evictions).size();
  return sweep;
}

double perSecond(int64_t count, uint32_t microBatches, Microseconds duration) {
  return 1e6 * static_cast<double>(count) * microBatches /
         static_cast<double>(std::max<Microseconds>(duration, 1));
}

/// Empty if the device has room for the weights, the gradients and the optimizer's state.
std::optional<Shards> shardsNeeded(const Findings& findings, const MemoryUse& use,
                                   const JobPrediction& predicted) {
  const int64_t room = predicted.room;
  const int64_t replicated = use.job.weights + trainedBytes(findings);
  if (predicted.fits != false || replicated + predicted.peak.parts.optimizer <= room)
    return std::nullopt;
  // A step that takes more than half of the device would have to shrink as well.
  int64_t stepBytes = 0;
  for (const MemorySample& sample : use.samples)
    stepBytes = std::max(stepBytes, sample.activations + sample.temporaries);
  const int64_t left = std::max<int64_t>(room - std::min(stepBytes, room / 2), 1);
  const int64_t state = optimizerCost(use.job, findings, std::nullopt).state;
  const auto shares = [](int64_t bytes, int64_t each) {
    return static_cast<int64_t>(llvm::divideCeil(bytes, each));
  };
  return replicated < room ? Shards{true, state, shares(state, room - replicated)}
                           : Shards{false, replicated + state, shares(replicated + state, left)};
}

} // namespace

int64_t bucketMemory(const Findings& findings, const Program& program, const Bucket& bucket) {
  int64_t bytes = 0;
  for (const ParameterId id : bucket.parameters())
    bytes += findings.parameters[id].bytes() * (program.splits(id) ? 2 : 1);
  return bytes;
}

int64_t largestPeak(const Device& device) {
  return device.isCpu ? device.memory
                      : (device.memory - kFixedMargin) / (100 + kMarginPercent) * 100;
}

// The fixed margin counts as taken even while the context and NCCL have less, as they grow later.
int64_t automaticBudget(int64_t size, int64_t available) {
  const int64_t usable = std::min(available, size - std::min(kFixedMargin, size / 4));
  return usable / (100 + kMarginPercent) * 100;
}

Microseconds sparedTime(const Findings& findings, const Program& program) {
  Microseconds time = 0;
  const auto timeOf = [](llvm::ArrayRef<Eviction> evictions) {
    double sum = 0;
    for (const Eviction& eviction : evictions)
      sum += static_cast<double>(eviction.time);
    return sum;
  };
  for (const CheckpointChoice& choice : program.budget.value_or(BudgetPlan()).choices) {
    const Segment& segment = findings.segments[choice.segment];
    const std::vector<Eviction> all = evictionsOf(segment);
    const double share = timeOf(choice.spared(all)) / std::max(timeOf(all), 1.0);
    time += std::llround(share * static_cast<double>(segment.recompute));
  }
  return std::min(time, findings.duration);
}

JobPrediction predictJob(const Schedule& schedule, const MemoryUse& use,
                         const StepPrediction& step) {
  const auto& [device, training, batch, weights, settings] = use.job;
  const OptimizerCost optimizer =
      optimizerCost(use.job, schedule.findings, schedule.program.sharding);
  const BucketMemory buckets(schedule, step);
  const int64_t inUpdate = std::max(
      {optimizer.temporaries, smallBuffers(schedule.findings, step), buckets.overlapAtEnd()});
  const int64_t workspace = blasWorkspace(device);
  EvictionSweep sweep = sweepUnder(schedule, use);
  const int64_t limit = usablePartOf(schedule.program.budget.value_or(BudgetPlan()).bytes);

  JobPrediction job;
  for (const MemorySample& sample : use.samples) {
    const bool isUpdate = sample.site.stage == Stage::Update;
    const Microseconds time = isUpdate ? INT64_MAX : sample.at - use.backwardAt;
    MemoryParts parts{.weights = weights,
                      .gradients = sample.gradients,
                      .buckets = training.hasWrapper ? buckets.taken(time) : 0,
                      .optimizer = optimizer.state,
                      .activations = sample.activations,
                      .temporaries = sample.temporaries + (isUpdate ? inUpdate : workspace)};
    // A micro-batch that does not sync moves nothing, and so has the higher peak if buckets stay.
    if (schedule.program.hasLazyBuckets ||
        (training.gradientViews && (isUpdate || training.microBatches == 1)))
      parts.gradients -= std::min(parts.gradients, buckets.moved(time));
    const int64_t held = sweep.advance(sample.at, limit - parts.total());
    parts.activations = std::min(parts.activations + held, kMaxBytes);
    job.curve.push_back({sample.site, sample.at, parts});
  }
  job.peak = *std::ranges::max_element(job.curve, {}, [](auto& p) { return p.parts.total(); });
  job.margin = device.isCpu ? 0 : kFixedMargin + (job.peak.parts.total() / 100 * kMarginPercent);
  job.room = largestPeak(device);
  job.isBeforeAmpere = !device.isCpu && computeCapability(device) < kAmpere;
  if (device.memory > 0)
    job.fits = job.peak.parts.total() <= job.room;
  job.shards = shardsNeeded(schedule.findings, use, job);

  // Each micro-batch but the first adds its gradients to those that are there.
  const MemorySample& end = use.samples.back();
  const Microseconds adding = kernelTime(device, {.bytes = 3 * end.gradients});
  const Microseconds spared = std::min(sparedTime(schedule.findings, schedule.program), end.at);
  const double total = (static_cast<double>(end.at - spared + adding) * training.microBatches) +
                       static_cast<double>((training.hasWrapper ? step.exposed : 0) - adding +
                                           kernelTime(device, {.bytes = optimizer.traffic}));
  job.duration = static_cast<Microseconds>(std::min(total, 0x1p60));
  job.tokensPerSecond = perSecond(batch.tokens, training.microBatches, job.duration);
  job.samplesPerSecond = perSecond(batch.samples, training.microBatches, job.duration);
  return job;
}

int64_t guessLargestBatch(int64_t batch, const JobPrediction& predicted) {
  const int64_t room = predicted.room;
  double factor = INT32_MAX;
  for (const auto& [site, at, parts] : predicted.curve) {
    const int64_t growing = site.stage == Stage::Update ? 0 : parts.activations + parts.temporaries;
    const int64_t left = room - (parts.total() - growing);
    if (left < 0)
      return 0;
    if (growing > 0)
      factor = std::min(factor, static_cast<double>(left) / static_cast<double>(growing));
  }
  return static_cast<int64_t>(std::min(factor * static_cast<double>(batch), double{INT32_MAX}));
}

} // namespace gradplan
