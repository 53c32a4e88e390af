// Every piece of advice has been planned with the very options that it names. Most plans need a new
// trace, so bounds on what a change can free rule out those that cannot fit.

#include "passes/advice.h"

#include "planner/cost/cost_model.h"
#include "planner/cost/devices.h"
#include "planner/cost/memory_model.h"

#include <cmath>
#include <map>

namespace gradplan {
namespace {

using Changes = std::vector<Change>;
using enum ChangeKind;

constexpr int64_t kUsualAdapterRank = 16;
constexpr int64_t kShortestSamples = 256;
constexpr int64_t kMostRanks = 1024;
/// A far larger batch would be another job, and some models take time to trace for each sample.
constexpr int64_t kMostGrowth = 8;

bool has(const Changes& changes, ChangeKind kind) {
  return std::ranges::count(changes, kind, &Change::kind) > 0;
}

Changes with(Changes changes, const Change& change) {
  std::erase_if(changes, [&](const Change& other) { return other.kind == change.kind; });
  changes.insert(std::ranges::upper_bound(changes, change.kind, {}, &Change::kind), change);
  return changes;
}

class Adviser {
public:
  Adviser(const Schedule& schedule, const Job& job, JobPrediction predicted,
          const Adjustable& adjustable, Replan replan)
      : schedule_(schedule), job_(job), predicted_(std::move(predicted)), adjustable_(adjustable),
        replan_(replan), batch_(adjustable.batch > 0 ? adjustable.batch : job.batch.samples) {}

  std::vector<Remedy> forSpareMemory() {
    if (schedule_.program.budget) // It has spent the spare memory already.
      return {};
    if (!schedule_.findings.segments.empty())
      offer({{SpareBudget}});
    if (const std::optional<Change> larger = largerBatch())
      offer({*larger});
    std::erase_if(remedies_, [](const Remedy& remedy) { return remedy.timePercent > 100; });
    return remedies_;
  }

  std::vector<Remedy> forTooLittleMemory() {
    for (const ChangeKind kind : ladder()) {
      if (kind != ShorterSamples)
        offer(mildest({}, kind));
    }
    if (remedies_.empty() || remedies_.front().changes.back().kind >= DoubleQuant) {
      offer(cheapestCombination());
      if (llvm::none_of(remedies_, [](auto& r) { return r.changes.back().kind < DoubleQuant; }))
        offer(mildest(degreesOf(Budget), MoreRanks));
    }
    std::ranges::stable_sort(remedies_, {}, [](auto& r) { return r.changes.back().kind; });
    return remedies_;
  }

private:
  bool allows(ChangeKind kind) const { return llvm::is_contained(adjustable_.kinds, kind); }

  /// The changes that this job could take on the ranks that it has, from the cheapest.
  std::vector<ChangeKind> ladder() const {
    std::vector<ChangeKind> kinds;
    for (int index = 0; index <= static_cast<int>(ShorterSamples); ++index) {
      const auto kind = static_cast<ChangeKind>(index);
      if (kind != MoreRanks && !degreesOf(kind).empty())
        kinds.push_back(kind);
    }
    return kinds;
  }

  bool applies(ChangeKind kind) const {
    const Training& training = job_.training;
    const std::optional<BudgetPlan>& budget = schedule_.program.budget;
    switch (kind) {
    case Budget:
      return !budget || budget->bytes > predicted_.room;
    case GradientViews:
      return training.hasWrapper && !training.gradientViews;
    case FusedOptimizer:
      return training.optimizer == Optimizer::AdamW;
    case EightBitOptimizer:
      return training.optimizer <= Optimizer::Float32AdamW &&
             training.optimizer != Optimizer::EightBitAdamW;
    case MoreRanks:
      return true;
    case FusedLoss:
      return allows(kind) && predicted_.peak.site.isInLoss();
    case HalfWeights:
      return allows(kind) && computeCapability(job_.device) >= kAmpere;
    case Float16Autocast: // Older cards have fused attention for no other half type.
    case Float16Weights:
      return allows(kind) && predicted_.isBeforeAmpere;
    default:
      return allows(kind);
    }
  }

  /// The ways to make a change, from the mildest.
  Changes degreesOf(ChangeKind kind) const {
    Changes degrees;
    if (!applies(kind))
      return degrees;
    if (kind == SmallerBatch) { // A step keeps its samples.
      const int64_t samples = batch_ * job_.training.microBatches;
      for (int64_t batch = batch_ - 1; batch >= adjustable_.leastBatch; --batch) {
        if (samples % batch == 0)
          degrees.push_back({kind, batch, samples / batch});
      }
    } else if (kind == ShorterSamples) {
      for (int64_t length = adjustable_.length / 2; length >= kShortestSamples; length /= 2)
        degrees.push_back({kind, length});
    } else if (kind == MoreRanks) {
      const int64_t ranks = schedule_.findings.link.value_or(Link()).ranks;
      for (int64_t more = 2 * ranks; more <= kMostRanks; more *= 2)
        degrees.push_back({kind, more});
    } else {
      degrees.push_back({kind, kind == Adapters ? kUsualAdapterRank : 0});
    }
    return degrees;
  }

  /// No less than the change frees at that moment.
  int64_t mostFreed(const Change& change, const MemoryPoint& point) const {
    const MemoryParts& parts = point.parts;
    const int64_t inUpdate = point.site.stage == Stage::Update ? parts.temporaries : 0;
    const int64_t inStep = parts.activations + parts.temporaries - inUpdate;
    // Autocast's copies of float32 weights are saved for backward.
    const int64_t casts = std::min(inStep, parts.weights / 2);
    switch (change.kind) {
    case GradientViews:
      return parts.gradients;
    case FusedOptimizer:
      return inUpdate;
    case Checkpoints:
      return parts.activations;
    case SmallerBatch:
      return inStep - (inStep / batch_ * change.count);
    case FusedLoss:
    case FusedAttention:
    case ShorterSamples:
      return inStep;
    case DoubleQuant:
      return parts.weights / 10;
    case NoUpcast:
    case HalfWeights:
      return (parts.total() + casts) / 2;
    case Float16Weights:
      return parts.total() - (parts.weights / 2);
    case Adapters: // With them, TRL needs no reference model.
      return parts.total() - (parts.weights / (job_.training.trainer == Trainer::Trl ? 2 : 1));
    case EightBitOptimizer:
      return parts.optimizer + inUpdate;
    case Quantize:
      return parts.weights + casts;
    default:
      return parts.total() - parts.weights;
    }
  }

  /// By what is known of any part of these changes.
  bool mayFit(const Changes& changes) const {
    const auto rulesOut = [&](const Changes& planned, const JobPrediction& predicted) {
      const auto isPlanned = [&](const Change& c) { return llvm::is_contained(planned, c); };
      if (llvm::count_if(changes, isPlanned) < std::ssize(planned))
        return false;
      return llvm::any_of(predicted.curve, [&](const MemoryPoint& point) {
        int64_t bytes = point.parts.total();
        for (const Change& change : changes)
          bytes -= isPlanned(change) ? 0 : mostFreed(change, point);
        return bytes > predicted_.room;
      });
    };
    return !rulesOut({}, predicted_) && llvm::none_of(plans_, [&](const auto& entry) {
      const auto& [planned, predicted] = entry.second;
      return predicted && rulesOut(planned, *predicted);
    });
  }

  /// Without the changes that build on one that is missing, or that another overrides.
  Changes effective(Changes changes) const {
    const auto dropUnless = [&](ChangeKind kind, bool holds) {
      std::erase_if(changes, [&](const Change& change) { return change.kind == kind && !holds; });
    };
    dropUnless(Quantize, !allows(Adapters) || has(changes, Adapters));
    dropUnless(Float16Weights, !allows(Adapters) || has(changes, Adapters));
    dropUnless(Float16Autocast, !has(changes, Float16Weights));
    dropUnless(DoubleQuant, !allows(Quantize) || has(changes, Quantize));
    dropUnless(Checkpoints, !has(changes, Budget));
    dropUnless(FusedOptimizer, !has(changes, EightBitOptimizer));
    return changes;
  }

  const std::optional<JobPrediction>& plan(const Changes& changes) {
    const auto [entry, isNew] = plans_.try_emplace(optionsFor(changes), changes, std::nullopt);
    if (const std::optional<Schedule> schedule = isNew ? replan_(entry->first) : std::nullopt)
      entry->second.second = predict(*schedule).job;
    return entry->second.second;
  }

  /// Empty if the job cannot be planned so.
  std::optional<bool> fits(const Changes& all) {
    const Changes changes = effective(all);
    if (changes.empty() || !mayFit(changes))
      return false;
    const std::optional<JobPrediction>& predicted = plan(changes);
    return predicted ? predicted->fits : std::nullopt;
  }

  /// With the mildest degree of `kind` that fits. Empty if none does.
  Changes mildest(const Changes& others, ChangeKind kind) {
    Changes degrees = degreesOf(kind);
    std::erase_if(degrees, [&](const Change& c) { return !mayFit(with(others, c)); });
    const auto fails = [&](const Change& c) { return fits(with(others, c)) != true; };
    // The bounds are often tight, so the first that they allow has the best chance.
    const auto found = degrees.empty() || !fails(degrees.front())
                           ? degrees.begin()
                           : std::partition_point(degrees.begin() + 1, degrees.end(), fails);
    return found == degrees.end() ? Changes() : with(others, *found);
  }

  /// Climbs the ladder until the job fits, and then gives up what it can, from the dearest.
  Changes cheapestCombination() {
    Changes changes;
    bool isEnough = false;
    for (const ChangeKind kind : ladder()) {
      const Changes more = with(changes, degreesOf(kind).back());
      const std::optional<bool> verdict = fits(more);
      changes = verdict.has_value() ? more : changes;
      isEnough = verdict == true;
      if (isEnough)
        break;
    }
    if (!isEnough)
      return {};
    for (const Change& change : Changes(changes.rbegin(), changes.rend())) {
      Changes others = changes;
      std::erase(others, change);
      const Changes milder = fits(others) == true ? others : mildest(others, change.kind);
      changes = milder.empty() ? changes : milder;
    }
    return changes;
  }

  /// Accumulation gives way first, as that leaves the step's samples as they are.
  std::optional<Change> largerBatch() const {
    const int64_t most = std::min(guessLargestBatch(batch_, predicted_), kMostGrowth * batch_);
    const int64_t steps = job_.training.microBatches;
    if (!allows(LargerBatch) || batch_ == 0 || most / batch_ < 2)
      return std::nullopt;
    int64_t times = std::min(most / batch_, steps);
    while (steps % times != 0)
      times -= 1;
    return times > 1 ? Change{LargerBatch, batch_ * times, steps / times}
                     : Change{LargerBatch, most, steps};
  }

  void offer(const Changes& all) {
    const Changes changes = effective(all);
    const auto isPart = [&](const Remedy& offered) {
      return llvm::all_of(offered.changes, [&](auto& c) { return llvm::is_contained(changes, c); });
    };
    if (llvm::any_of(remedies_, isPart) || fits(changes) != true)
      return;
    const JobPrediction changed = plan(changes).value_or(JobPrediction());
    const auto timeOf = [](const JobPrediction& job) {
      const double rate = job.tokensPerSecond > 0 ? job.tokensPerSecond : job.samplesPerSecond;
      return rate > 0 ? 1 / rate : static_cast<double>(std::max<Microseconds>(job.duration, 1));
    };
    remedies_.push_back({changes, changed.peak.parts.total(),
                         std::llround(std::min(100 * timeOf(changed) / timeOf(predicted_), 1e9))});
  }

  const Schedule& schedule_;
  const Job& job_;
  JobPrediction predicted_;
  const Adjustable& adjustable_;
  Replan replan_;
  int64_t batch_;
  std::map<std::vector<std::string>, std::pair<Changes, std::optional<JobPrediction>>> plans_;
  std::vector<Remedy> remedies_;
};

} // namespace

std::vector<Remedy> advise(const Schedule& schedule, const Adjustable& adjustable, Replan replan) {
  const std::optional<MemoryUse>& use = schedule.findings.memory;
  const std::optional<JobPrediction> predicted = predict(schedule).job;
  if (!use || !predicted || !predicted->fits)
    return {};
  Adviser adviser(schedule, use->job, *predicted, adjustable, replan);
  return *predicted->fits ? adviser.forSpareMemory() : adviser.forTooLittleMemory();
}

} // namespace gradplan
