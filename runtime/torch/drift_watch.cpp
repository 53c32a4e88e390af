#include "runtime/torch/drift_watch.h"

#include "planner/ir/error.h"
#include "runtime/torch/checksum.h"

#include <bit>

namespace gradplan {
namespace {

constexpr uint64_t kLongestInterval = 1024;

} // namespace

void DriftWatch::vote(Report& report) const {
  if (!latest_)
    return;
  if (latest_->arrival.isReached())
    report.weights = Vote(*latest_->value.const_data_ptr<int64_t>());
  else
    report.wrapper |= kAwaitsChecksum;
}

// Frozen weights cannot drift by training, and can be most of a model.
std::vector<at::Tensor> DriftWatch::trainable(const Report& merged) const {
  std::vector<at::Tensor> tensors(model_.size());
  for (ParameterId id = 0; id < model_.size(); ++id) {
    if (merged.gradients[id] & kTrainable)
      tensors[id] = model_.tensor(id);
  }
  return tensors;
}

std::optional<std::string> DriftWatch::afterRound(const Channel& channel, const Report& merged,
                                                  uint64_t round) {
  if (hasReportedWeights_ || channel.size() == 1 || (merged.wrapper & kAwaitsChecksum))
    return std::nullopt;
  latest_.reset();
  const c10::Device device = model_.device();
  const auto differing = merged.weights.isUnanimous()
                             ? llvm::SmallVector<size_t>()
                             : findDiffering(channel, trainable(merged), device);
  if (!differing.empty()) {
    hasReportedWeights_ = true;
    return compose(
        "gradplan: in round {0}, the ranks have different values of '{1}'{2}. Unless that is "
        "meant, as in local SGD, look for an optimizer step, a learning rate or a change to the "
        "weights or gradients that is not the same on all ranks.",
        round, model_.name(differing.front()),
        differing.size() > 1 ? compose(" and {0} more", differing.size() - 1) : "");
  }
  if (std::has_single_bit(round) || round % kLongestInterval == 0) {
    const at::Tensor value = checksum(trainable(merged), device);
    latest_ = {value.to(at::device(at::kCPU), /*non_blocking=*/true), Timestamp(device)};
  }
  return std::nullopt;
}

std::string DriftWatch::reportUnaveragedStep(ParameterId id) {
  hasReportedSteps_ = true;
  return compose("gradplan: an optimizer has stepped '{0}' twice with no averaging in between. "
                 "Unless you average its gradient yourself, the ranks drift apart. Only backward() "
                 "averages, so gradients from autograd.grad stay local.",
                 model_.name(id));
}

} // namespace gradplan
