#include "runtime/autograd/weight_watch.h"

#include <ATen/ops/isclose.h>
#include <llvm/ADT/STLExtras.h>
#include <torch/csrc/autograd/variable.h>

#include <bit>

namespace gradplan {

void WeightWatch::before(ParameterId id, const at::Tensor& parameter) {
  if (!torch::autograd::impl::post_acc_grad_hooks(parameter))
    return;
  Watched& watched = watched_[id];
  watched.copy =
      std::has_single_bit(++watched.contributions) ? parameter.detach().clone() : at::Tensor();
}

void WeightWatch::after(ParameterId id, const at::Tensor& parameter) {
  const auto found = watched_.find(id);
  if (found == watched_.end() || !found->second.copy.defined())
    return;
  const at::Tensor copy = std::exchange(found->second.copy, {});
  const at::Tensor isSame = at::isclose(copy, parameter.detach(), 0, 0, /*equal_nan=*/true).all();
  pending_.push_back({id, found->second.contributions == 1,
                      isSame.to(at::device(at::kCPU), /*non_blocking=*/true),
                      Timestamp(parameter.device())});
}

std::optional<ParameterId> WeightWatch::takeChanged() {
  // The latest goes first, after which the others have arrived.
  for (const Comparison& comparison : llvm::reverse(pending_)) {
    if (comparison.isFirst)
      comparison.arrival.wait();
  }
  std::optional<ParameterId> changed;
  std::erase_if(pending_, [&](const Comparison& comparison) {
    const bool hasArrived = comparison.arrival.isReached();
    if (hasArrived && !comparison.isSame.item<bool>())
      changed = comparison.parameter;
    return hasArrived;
  });
  return changed;
}

} // namespace gradplan
