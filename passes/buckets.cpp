// Cuts the gradients, in the order in which they complete, so that the cost model's time is least.
//
// Given a deadline, cutting from the end and making each bucket as large as the deadline allows
// needs the fewest buckets. So the search is over one number: the delay that buys fewer launches.

#include "passes/passes.h"
#include "planner/cost/cost_model.h"

#include <llvm/ADT/Sequence.h>

#include <cmath>
#include <map>

namespace gradplan {
namespace {

/// The loads from `begin` up to the next cut. They make one bucket in each lane.
struct Cut {
  size_t begin;
  BucketReason reason;
};

/// However wrong the times are, they lose no more than the largest bucket takes on the link. With N
/// equal buckets that take T together, the margin's share of T / N and the N launches cost least at
/// N = sqrt(margin * T / latency).
int64_t largestPrudentBucket(int64_t bytes, const PlanOptions& options, const Findings& findings) {
  // Without a backward, as in a repair, all gradients are ready and no time can be wrong.
  if (findings.duration == 0)
    return bytes;
  const Link link = findings.link.value_or(Link());
  const double margin = findings.varies ? 1 : static_cast<double>(options.marginPercent) / 100;
  const double launches = std::sqrt(margin * static_cast<double>(link.transferTime(bytes)) /
                                    static_cast<double>(std::max<Microseconds>(link.latency, 1)));
  return bytes / std::max<int64_t>(std::llround(launches), 1);
}

class Cutter {
public:
  Cutter(llvm::ArrayRef<Completion> loads, const PlanOptions& options, const Findings& findings,
         const Program& program)
      : loads_(loads), link_(findings.link.value_or(Link())),
        cap_(options.bucketCapBytes.value_or(INT64_MAX)),
        ideal_(findings.duration + unavoidableTime(findings, program)),
        bytesFrom_(loads.size() + 1), slotBytesFrom_(loads.size() + 1) {
    for (size_t i = loads.size(); i-- > 0;) {
      const int64_t bytes = findings.parameters[loads[i].parameter].bytes();
      bytesFrom_[i] = bytesFrom_[i + 1] + bytes;
      slotBytesFrom_[i] = slotBytesFrom_[i + 1] + slotBytes(bytes);
    }
    prudentBytes_ = largestPrudentBucket(bytesFrom_.front(), options, findings);
  }

  /// Last bucket first.
  std::vector<Cut> best() const {
    // Starts with the fewest buckets, and adds more for as long as one could pay for its launch.
    std::vector<Cut> best;
    Microseconds bestCost = INT64_MAX;
    Microseconds delay = kNoDeadline;
    while (const auto cuts = cutWithin(delay)) {
      const Microseconds launches = link_.launchTime() * std::ssize(*cuts);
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

  /// With the padding between the gradients.
  int64_t packedBytes(size_t begin, size_t end) const {
    return slotBytesFrom_[begin] - slotBytesFrom_[end - 1] + bytesFrom_[end - 1] - bytesFrom_[end];
  }

  /// How far past the ideal the round ends if this bucket holds the link up.
  Microseconds delayFrom(size_t begin, size_t end, size_t bucketsAfter) const {
    const Microseconds sending = (link_.latency * static_cast<int64_t>(bucketsAfter + 1)) +
                                 link_.transferTime(bytesFrom_[begin]);
    return std::max<Microseconds>(loads_[end - 1].at + sending - ideal_, 0);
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
        if (packedBytes(begin - 1, end) > cap_)
          return BucketReason::Cap;
        if (bytesFrom_[begin - 1] - bytesFrom_[end] > prudentBytes_)
          return BucketReason::Varies;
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

  llvm::ArrayRef<Completion> loads_;
  Link link_;
  int64_t cap_;
  /// When the round could at best be over.
  Microseconds ideal_;
  std::vector<int64_t> bytesFrom_;
  std::vector<int64_t> slotBytesFrom_;
  int64_t prudentBytes_ = 0;
};

void appendBuckets(llvm::ArrayRef<Completion> loads, BucketReason reason,
                   const PlanOptions& options, const Findings& findings, Program& program) {
  std::map<std::pair<uint32_t, DType>, Bucket> lanes;
  for (const Completion& load : loads) {
    const Parameter& parameter = findings.parameters[load.parameter];
    Bucket& bucket = lanes[parameter.lane()];
    bucket.reason = reason;
    bucket.after = loads.back().after;
    bucket.operands.push_back({load.parameter, load.contributions});
    if (options.bucketCapBytes && loads.size() == 1)
      bucket.pieces = piecesWithin(parameter.elements(), parameter.dtype, *options.bucketCapBytes);
  }
  llvm::append_range(program.buckets, llvm::make_second_range(lanes));
}

} // namespace

void formBuckets(const Findings& findings, const PlanOptions& options, Program& program) {
  const std::vector<Completion> loads = denseLoads(findings, program);
  if (loads.empty())
    return;
  const std::vector<Cut> cuts = Cutter(loads, options, findings, program).best();
  for (size_t i = cuts.size(); i-- > 0;) {
    const size_t end = i == 0 ? loads.size() : cuts[i - 1].begin;
    appendBuckets(llvm::ArrayRef<Completion>(loads).slice(cuts[i].begin, end - cuts[i].begin),
                  cuts[i].reason, options, findings, program);
  }
}

std::vector<Bucket> bucketsOfReady(std::vector<Parameter> parameters, const ParameterIds& ready,
                                   std::optional<int64_t> capBytes) {
  Findings findings{.parameters = std::move(parameters)};
  for (const ParameterId id : ready)
    findings.completions.push_back({.parameter = id});
  Program program;
  formBuckets(findings, {capBytes}, program);
  return std::move(program.buckets);
}

} // namespace gradplan
