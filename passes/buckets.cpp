// Cuts the gradients, in the order in which they complete, so that the cost model's time is least.
//
// Given a deadline, cutting from the end and making each bucket as large as the deadline allows
// needs the fewest buckets. So the search is over one number: the delay that buys fewer launches.

#include "passes/passes.h"
#include "planner/schedule/cost_model.h"

#include <llvm/ADT/Sequence.h>

#include <map>

namespace gradplan {
namespace {

/// The loads from `begin` up to the next cut. They make one bucket in each lane.
struct Cut {
  size_t begin;
  BucketReason reason;
};

/// A first round, an estimate or a long batch can be many times as long as a later round. Allowing
/// for that costs only a few small buckets at the start.
llvm::SmallVector<int64_t> pacesToWithstand(int64_t driftPercent) {
  constexpr int64_t kShortestPercent = 12;
  llvm::SmallVector<int64_t> percents = pacesWithin(driftPercent);
  for (int64_t percent = percents.front() * 3 / 4; driftPercent > 0 && percent >= kShortestPercent;
       percent = percent * 3 / 4)
    percents.push_back(percent);
  return percents;
}

/// Parts of backward can also shift against each other, or be skipped. A small share of it goes on
/// launches that keep the link busy whatever comes later.
int64_t spareLaunches(const PlanOptions& options, const Schedule& schedule) {
  constexpr int64_t kMostIfSteady = 16;
  const Microseconds latency = std::max<Microseconds>(schedule.link.value_or(Link()).latency, 1);
  const int64_t inOnePercent = schedule.duration / 100 / latency;
  if (schedule.varies)
    return inOnePercent;
  return options.driftPercent > 0 ? std::min(inOnePercent / 2, kMostIfSteady) : 0;
}

class Cutter {
public:
  Cutter(llvm::ArrayRef<Load> loads, const PlanOptions& options, const Schedule& schedule)
      : loads_(loads), link_(schedule.link.value_or(Link())),
        cap_(options.bucketCapBytes.value_or(INT64_MAX)), bytesFrom_(loads.size() + 1) {
    for (size_t i = loads.size(); i-- > 0;)
      bytesFrom_[i] = bytesFrom_[i + 1] + loads[i].bytes;
    if (const int64_t launches = spareLaunches(options, schedule); launches > 1)
      prudentBytes_ = bytesFrom_.front() / launches;
    // The extremes are not the worst: one is bound by the link, and the other has time to spare.
    for (const int64_t percent : pacesToWithstand(options.driftPercent)) {
      Pace pace{percent, (schedule.duration * percent / 100) + link_.status};
      for (size_t i = 0; i < loads.size(); ++i)
        pace.ideal = std::max(pace.ideal, readyAt(i, pace) + link_.transferTime(bytesFrom_[i]));
      paces_.push_back(pace);
    }
  }

  /// Last bucket first.
  std::vector<Cut> best() const {
    // Starts with the fewest buckets, and adds more for as long as one could pay for its launch.
    std::vector<Cut> best;
    Microseconds bestCost = INT64_MAX;
    Microseconds delay = kNoDeadline;
    while (const auto cuts = cutWithin(delay)) {
      const Microseconds launches = link_.latency * std::ssize(*cuts);
      if (launches >= bestCost)
        break;
      delay = delayOf(*cuts);
      if (delay + launches < bestCost) {
        bestCost = delay + launches;
        best = *cuts;
      }
      // Only a shorter delay can win from here. Long models skip gains too small to measure.
      delay =
          std::min(delay, bestCost - launches) - 1 - (loads_.size() > kExactUpTo ? delay / 64 : 0);
    }
    return best;
  }

private:
  static constexpr Microseconds kNoDeadline = INT64_MAX / 4;
  static constexpr size_t kExactUpTo = 64;

  /// Backward running at some percentage of its traced time, and when the link could at best be
  /// done.
  struct Pace {
    int64_t percent;
    Microseconds ideal;
  };

  Microseconds readyAt(size_t load, const Pace& pace) const {
    return loads_[load].readyAt * pace.percent / 100;
  }

  /// How far past the ideal the round ends, at the worst pace, if this bucket holds the link up.
  Microseconds delayFrom(size_t begin, size_t end, size_t bucketsAfter) const {
    const Microseconds sending = (link_.latency * static_cast<int64_t>(bucketsAfter + 1)) +
                                 link_.transferTime(bytesFrom_[begin]);
    Microseconds delay = 0;
    for (const Pace& pace : paces_)
      delay = std::max(delay, readyAt(end - 1, pace) + sending - pace.ideal);
    return delay;
  }

  Microseconds delayOf(llvm::ArrayRef<Cut> cuts) const {
    Microseconds delay = 0;
    for (size_t i = 0, end = loads_.size(); i < cuts.size(); end = cuts[i++].begin)
      delay = std::max(delay, delayFrom(cuts[i].begin, end, i));
    return delay;
  }

  std::optional<std::vector<Cut>> cutWithin(Microseconds delay) const {
    std::vector<Cut> cuts;
    for (size_t end = loads_.size(); end > 0; end = cuts.back().begin) {
      const auto isInTime = [&](size_t begin) {
        return delayFrom(begin, end, cuts.size()) <= delay;
      };
      const auto reasonToStopAt = [&](size_t begin) -> std::optional<BucketReason> {
        if (begin == 0)
          return BucketReason::Rest;
        const int64_t grown = bytesFrom_[begin - 1] - bytesFrom_[end];
        if (grown > std::min(cap_, prudentBytes_))
          return grown > cap_ ? BucketReason::Cap : BucketReason::Varies;
        return isInTime(begin - 1) ? std::nullopt : std::optional(BucketReason::Deadline);
      };
      if (!isInTime(end - 1))
        return std::nullopt;
      // What stops a bucket at one size stops it at any larger.
      const auto begins = llvm::reverse(llvm::seq<size_t>(0, end));
      const size_t begin =
          *llvm::partition_point(begins, [&](size_t at) { return !reasonToStopAt(at); });
      cuts.push_back({begin, reasonToStopAt(begin).value_or(BucketReason::Rest)});
    }
    return cuts;
  }

  llvm::ArrayRef<Load> loads_;
  Link link_;
  int64_t cap_;
  int64_t prudentBytes_ = INT64_MAX;
  std::vector<int64_t> bytesFrom_;
  llvm::SmallVector<Pace> paces_;
};

void appendBuckets(llvm::ArrayRef<Load> loads, BucketReason reason, const PlanOptions& options,
                   Schedule& schedule) {
  std::map<std::pair<uint32_t, DType>, Bucket> lanes;
  for (const Load& load : loads) {
    const Parameter& parameter = schedule.parameters[load.parameter];
    Bucket& bucket = lanes[parameter.lane()];
    bucket.reason = reason;
    bucket.after = loads.back().after;
    bucket.parameters.push_back(load.parameter);
    if (options.bucketCapBytes && loads.size() == 1)
      bucket.pieces = piecesWithin(parameter.elements(), parameter.dtype, *options.bucketCapBytes);
  }
  llvm::append_range(schedule.buckets, llvm::make_second_range(lanes));
}

} // namespace

void formBuckets(const PlanOptions& options, Schedule& schedule) {
  schedule.buckets.clear();
  const std::vector<Load> loads = denseLoads(schedule);
  if (loads.empty())
    return;
  const std::vector<Cut> cuts = Cutter(loads, options, schedule).best();
  for (size_t i = cuts.size(); i-- > 0;) {
    const size_t end = i == 0 ? loads.size() : cuts[i - 1].begin;
    appendBuckets(llvm::ArrayRef<Load>(loads).slice(cuts[i].begin, end - cuts[i].begin),
                  cuts[i].reason, options, schedule);
  }
}

} // namespace gradplan
