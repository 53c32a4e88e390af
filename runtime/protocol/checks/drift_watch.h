#pragma once

#include "runtime/protocol/messages/status.h"
#include "runtime/protocol/weights.h"

#include <set>

namespace gradplan {

/// Notices ranks that train apart, whatever the cause. Each of its two findings is given once.
class DriftWatch {
public:
  explicit DriftWatch(Weights& weights) : weights_(weights) {}

  /// Adds the latest checksum of the weights, unless the host would have to wait for it.
  void vote(Report& report) const;
  /// A collective if the vote shows a difference. Returns that in words. Begins another checksum
  /// in the first rounds, and then ever more rarely.
  std::optional<std::string> afterRound(const Report& merged, uint64_t round);
  /// Call instead while some rank is out of inputs, and so rightly has other weights.
  void skipRound() { hasChecksum_ = false; }

  /// Call for a round, and for a pass that the trainer has asked to stay local.
  void forgetSteps() { steppedOptimizers_.clear(); }
  /// Returns whether the optimizer has stepped before since then, and that is yet to be reported.
  bool noteStep(int64_t optimizer) {
    return !hasReportedSteps_ && !steppedOptimizers_.insert(optimizer).second;
  }
  std::string reportUnaveragedStep(ParameterId id);

private:
  Weights& weights_;
  bool hasChecksum_ = false;
  std::set<int64_t> steppedOptimizers_;
  bool hasReportedWeights_ = false;
  bool hasReportedSteps_ = false;
};

} // namespace gradplan
