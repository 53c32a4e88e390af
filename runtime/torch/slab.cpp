#include "runtime/torch/slab.h"

#include "planner/trace/model.h"
#include "runtime/torch/pack.h"

#include <ATen/record_function.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/strides.h>
#include <llvm/ADT/STLExtras.h>

namespace gradplan {

at::DimVector gradientStrides(const at::Tensor& parameter) {
  return parameter.is_non_overlapping_and_dense() ? at::DimVector(parameter.strides())
                                                  : c10::contiguous_strides(parameter.sizes());
}

Slab::Slab(llvm::ArrayRef<Gradient*> gradients, uint32_t pieces, Memory memory,
           std::optional<at::ScalarType> wireType)
    : pieceCount_(pieces), memory_(memory) {
  const at::Tensor& first = gradients.front()->parameter();
  options_ = at::dtype(gradientType(first)).device(first.device());
  if (wireType && at::isFloatingType(gradientType(first)) &&
      c10::elementSize(*wireType) < options_.dtype().itemsize())
    wireType_ = wireType;
  for (Gradient* gradient : gradients) {
    const at::Tensor& parameter = gradient->parameter();
    slots_.push_back({gradient, at::DimVector(parameter.sizes()), gradientStrides(parameter)});
    elements_ += parameter.numel();
  }
}

void Slab::launch(const Channel& channel) {
  RECORD_USER_SCOPE("gradplan::bucket");
  const c10::DeviceGuard device(options_.device());
  // Scaling before the sum keeps half-precision gradients from overflowing.
  pack(channel.share());
  send(channel);
}

const at::Tensor& Slab::pack(double scale) {
  const c10::DeviceGuard device(options_.device());
  size_t residents = 0;
  for (size_t i = 0; memory_ == Memory::Shared && i < views_.size(); ++i) {
    const Gradient& gradient = *slots_[i].gradient;
    residents += holdsOnlyCopy(i) && gradient.isDense() && gradient.value().is_set_to(views_[i]) &&
                         gradient.canMove()
                     ? 1
                     : 0;
  }
  claimMemory(residents);
  awaitContributions();

  std::vector<at::Tensor> sources(slots_.size());
  hadMisfit_ = false;
  for (size_t i = 0; i < slots_.size(); ++i) {
    Gradient& gradient = *slots_[i].gradient;
    if (fits(slots_[i]))
      sources[i] = movesIn(i) ? gradient.moveInto(views_[i]) : gradient.takeForPacking();
    else
      hadMisfit_ = true;
  }
  packScaled(flat_, views_, sources, scale);
  return flat_;
}

void Slab::launchBlank(const Channel& channel) {
  const c10::DeviceGuard device(options_.device());
  claimMemory(0);
  flat_.zero_();
  send(channel);
}

void Slab::send(const Channel& channel) {
  if (wireType_ && elements_ > 0)
    wire_ = flat_.to(*wireType_);
  for (const at::Tensor& piece : wire_.defined() ? wire_.tensor_split(pieceCount_) : pieces_)
    works_.push_back(channel.reduce(piece));
}

void Slab::publish(size_t index) {
  Gradient& gradient = *slots_[index].gradient;
  gradient.publish(views_[index], memory_ == Memory::Lent ? !gradient.isKept : movesIn(index));
}

bool Slab::movesIn(size_t index) const {
  return memory_ == Memory::Shared && !slots_[index].gradient->pinned;
}

void Slab::wait() {
  llvm::for_each(works_, await);
  works_.clear();
  const c10::impl::VirtualGuardImpl backend(options_.device().type());
  const c10::Stream reading = backend.getStream(options_.device());
  backend.recordDataPtrOnStream(flat_.storage().data_ptr(), reading);
  if (const at::Tensor wire = std::exchange(wire_, {}); wire.defined()) {
    backend.recordDataPtrOnStream(wire.storage().data_ptr(), reading);
    flat_.copy_(wire);
  }
}

void Slab::fence() const {
  if (options_.device().is_cuda())
    llvm::for_each(works_, await);
}

bool Slab::isStuck() const {
  return llvm::any_of(works_,
                      [](const Work& work) { return !work->isCompleted() || work->exception(); });
}

void Slab::whenDone(std::function<void()> callback) const {
  if (!works_.empty())
    works_.back()->getFuture()->addCallback(
        [callback = std::move(callback)](c10::ivalue::Future& /*done*/) { callback(); });
}

bool Slab::fits(const Slot& slot) const {
  const at::Tensor& parameter = slot.gradient->parameter();
  return gradientType(parameter) == options_.dtype() && parameter.device() == options_.device() &&
         parameter.sizes() == at::IntArrayRef(slot.sizes) &&
         (parameter.strides() == at::IntArrayRef(slot.strides) ||
          gradientStrides(parameter) == slot.strides);
}

// While a gradient that borrowed the memory lives, in a `.grad` or elsewhere, the memory is its
// own.
void Slab::claimMemory(size_t residents) {
  if (flat_.defined()) {
    wait(); // An abandoned round leaves its collectives running.
    if (flat_.storage().use_count() == ownReferences_ + residents &&
        static_cast<int64_t>(flat_.storage().nbytes()) == bytes())
      return;
    // The trainer keeps its gradients. Lending again could cost a whole slab for each that it
    // keeps.
    if (memory_ == Memory::Lent) {
      for (const Slot& slot : slots_)
        slot.gradient->isKept = true;
    }
  }
  const c10::InferenceMode writable(false);
  flat_ = at::empty({elements_}, options_);
  views_.clear();
  int64_t offset = 0;
  for (const Slot& slot : slots_) {
    views_.push_back(flat_.as_strided(slot.sizes, slot.strides, offset));
    offset += views_.back().numel();
  }
  pieces_ = elements_ == 0 ? std::vector<at::Tensor>() : flat_.tensor_split(pieceCount_);
  ownReferences_ = flat_.storage().use_count();
}

// Backward nodes run on the streams of their forwards, which need not be the one that packs.
void Slab::awaitContributions() const {
  if (options_.device().is_cpu())
    return;
  const c10::impl::VirtualGuardImpl backend(options_.device().type());
  const c10::Stream packing = backend.getStream(options_.device());
  llvm::SmallVector<c10::Stream> awaited;
  for (const Slot& slot : slots_) {
    const std::optional<c10::Stream> producing = slot.gradient->stream();
    if (!producing || *producing == packing || producing->device() != packing.device())
      continue;
    if (slot.gradient->isDense())
      backend.recordDataPtrOnStream(slot.gradient->value().storage().data_ptr(), packing);
    if (llvm::is_contained(awaited, *producing))
      continue;
    awaited.push_back(*producing);
    c10::Event produced(producing->device_type());
    produced.record(*producing);
    produced.block(packing);
  }
}

} // namespace gradplan
