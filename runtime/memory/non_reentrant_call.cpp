#include "runtime/memory/non_reentrant_call.h"

namespace gradplan {

NonReentrantCall::NonReentrantCall(Budget& budget, const SegmentId& id, at::TensorList inputs,
                                   bool isAdded)
    : SegmentCall(budget, isAdded ? Kind::Added : Kind::NonReentrant, id, inputs),
      isAdded_(isAdded) {
  auto slots = std::make_shared<Slots>();
  slots_ = slots;
  // Any call of a block may prove unfit to run twice, as by a collective in every fourth step.
  if (isAdded)
    owned_ = slots;
  beginForward(mayKeep() ? std::move(slots) : nullptr);
}

std::unique_ptr<NonReentrantCall::Saved> NonReentrantCall::save(const at::Tensor& tensor) {
  size_t index = SIZE_MAX;
  if (const std::shared_ptr<Slots> slots = slots_.lock()) {
    index = slots->size();
    // An output would otherwise hold the node that holds it.
    slots->push_back({tensor.detach(), tensor._version()});
  }
  return std::make_unique<Saved>(shared_from_this(), index);
}

void NonReentrantCall::finish() {
  obstacle_ = endForward({});
  isInForward_ = false;
  if (obstacle_ && isAdded_)
    giveWay();
  if (hasGivenWay_) {
    abandon();
    return;
  }
  owned_.reset();
  if (obstacle_)
    revoke(*obstacle_);
}

bool NonReentrantCall::changesBuffers() const {
  const std::optional<Effects>& effects = record().effects;
  return effects && effects->changesBuffers;
}

at::Tensor NonReentrantCall::take(size_t index) {
  const bool mayRecompute = !hasGivenWay_ && !isInForward_;
  if (mayRecompute && !std::exchange(isInBackward_, true)) {
    owned_ = std::static_pointer_cast<Slots>(beginBackward());
    if (owned_ && llvm::any_of(*owned_, std::mem_fn(&Slot::isOverwritten))) {
      owned_.reset();
      revoke(CheckpointReason::Overwritten);
    }
  }
  const std::shared_ptr<Slots> slots = slots_.lock();
  if (!slots || index >= slots->size())
    return {};
  Slot& slot = (*slots)[index];
  // Autograd leaves this check out for a tensor that has gone through hooks.
  TORCH_CHECK(!hasGivenWay_ || !slot.isOverwritten(),
              "one of the variables needed for gradient computation has been modified by an "
              "inplace operation");
  if (slot.isOverwritten())
    return {};
  // The checkpoint frees each tensor as it hands it over, and a second backward recomputes.
  return mayRecompute ? std::move(slot.tensor) : slot.tensor;
}

void NonReentrantCall::forget(size_t index) {
  if (const std::shared_ptr<Slots> slots = slots_.lock(); slots && index < slots->size())
    const at::Tensor freed = std::move((*slots)[index].tensor);
}

} // namespace gradplan
