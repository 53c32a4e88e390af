#pragma once

#include "planner/trace/model.h"
#include "runtime/protocol/status.h"
#include "runtime/torch/channel.h"
#include "runtime/torch/stopwatch.h"

#include <set>

namespace gradplan {

/// Notices ranks that train apart, whatever the cause. Each of its two findings is given once.
class DriftWatch {
public:
  explicit DriftWatch(const Model& model) : model_(model) {}

  /// Adds the latest checksum of the weights, unless the host would have to wait for it.
  void vote(Report& report) const;
  /// A collective if the vote shows a difference. Returns that in words. Begins another checksum
  /// in the first rounds, and then ever more rarely.
  std::optional<std::string> afterRound(const Channel& channel, const Report& merged,
                                        uint64_t round);
  /// Call instead while some rank is out of inputs, and so rightly has other weights.
  void skipRound() { latest_.reset(); }

  /// Call for a round, and for a pass that the trainer has asked to stay local.
  void forgetSteps() { steppedOptimizers_.clear(); }
  /// Returns whether the optimizer has stepped before since then, and that is yet to be reported.
  bool noteStep(int64_t optimizer) {
    return !hasReportedSteps_ && !steppedOptimizers_.insert(optimizer).second;
  }
  std::string reportUnaveragedStep(ParameterId id);

private:
  struct Checksum {
    /// On the host, once the device has come to `arrival`.
    at::Tensor value;
    Timestamp arrival;
  };

  std::vector<at::Tensor> trainable(const Report& merged) const;

  const Model& model_;
  std::optional<Checksum> latest_;
  std::set<int64_t> steppedOptimizers_;
  bool hasReportedWeights_ = false;
  bool hasReportedSteps_ = false;
};

} // namespace gradplan
