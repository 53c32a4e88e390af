#include "runtime/protocol/checks/drift_watch.h"

#include "planner/ir/error.h"

#include <bit>

namespace gradplan {
namespace {

constexpr uint64_t kLongestInterval = 1024;

} // namespace

void DriftWatch::vote(Report& report) const {
  if (!hasChecksum_)
    return;
  if (const std::optional<uint64_t> checksum = weights_.readChecksum())
    report.weights = Vote(*checksum);
  else
    report.wrapper |= kAwaitsChecksum;
}

std::optional<std::string> DriftWatch::afterRound(const Report& merged, uint64_t round) {
  if (hasReportedWeights_ || (merged.wrapper & kAwaitsChecksum))
    return std::nullopt;
  hasChecksum_ = false;
  const ParameterIds differing =
      merged.weights.isUnanimous() ? ParameterIds() : weights_.findDrifted(merged.trainable());
  if (!differing.empty()) {
    hasReportedWeights_ = true;
    return compose(
        "gradplan: in round {0}, the ranks have different values of '{1}'{2}. Unless that is "
        "meant, as in local SGD, look for an optimizer step, a learning rate or a change to the "
        "weights or gradients that is not the same on all ranks.",
        round, weights_.name(differing.front()),
        differing.size() > 1 ? compose(" and {0} more", differing.size() - 1) : "");
  }
  if (std::has_single_bit(round) || round % kLongestInterval == 0) {
    // Frozen weights cannot drift by training, and can be most of a model.
    weights_.beginChecksum(merged.trainable());
    hasChecksum_ = true;
  }
  return std::nullopt;
}

std::string DriftWatch::reportUnaveragedStep(ParameterId id) {
  hasReportedSteps_ = true;
  return compose("gradplan: an optimizer has stepped '{0}' twice with no averaging in between. "
                 "Unless you average its gradient yourself, the ranks drift apart. Only backward() "
                 "averages, so gradients from autograd.grad stay local.",
                 weights_.name(id));
}

} // namespace gradplan
