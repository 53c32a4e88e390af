#include "runtime/torch/slab.h"

#include "planner/trace/model.h"

#include <ATen/ScalarOps.h>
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

Slab::Slab(llvm::ArrayRef<Gradient*> gradients, uint32_t pieces, bool lends)
    : pieceCount_(pieces), lends_(lends) {
  const at::Tensor& first = gradients.front()->parameter();
  options_ = at::dtype(gradientType(first)).device(first.device());
  for (Gradient* gradient : gradients) {
    const at::Tensor& parameter = gradient->parameter();
    slots_.push_back(
        {gradient, at::DimVector(parameter.sizes()), gradientStrides(parameter), elements_, {}});
    elements_ += parameter.numel();
  }
  allocate();
}

void Slab::launch(const Channel& channel) {
  RECORD_USER_SCOPE("gradplan::bucket");
  const c10::DeviceGuard device(options_.device());
  wait(); // An abandoned round leaves its collectives running.
  if (!ownsMemory()) {
    // The trainer keeps its gradients. Lending again could cost a whole slab for each that it
    // keeps.
    lends_ = false;
    allocate();
  }
  awaitContributions();
  // Scaling before the sum keeps half-precision gradients from overflowing.
  pack(1.0 / channel.size());
  for (const at::Tensor& piece : pieces_)
    works_.push_back(channel.reduce(piece));
}

void Slab::wait() {
  for (const Work& work : std::exchange(works_, {}))
    work->wait();
  const c10::impl::VirtualGuardImpl backend(options_.device().type());
  backend.recordDataPtrOnStream(flat_.storage().data_ptr(), backend.getStream(options_.device()));
}

bool Slab::fits(const Slot& slot) const {
  const at::Tensor& parameter = slot.gradient->parameter();
  return gradientType(parameter) == options_.dtype() && parameter.device() == options_.device() &&
         parameter.sizes() == at::IntArrayRef(slot.sizes) &&
         gradientStrides(parameter) == slot.strides;
}

// While a gradient that borrowed the memory lives, in a `.grad` or elsewhere, the memory is its
// own.
bool Slab::ownsMemory() const {
  return flat_.storage().use_count() == ownReferences_ &&
         static_cast<int64_t>(flat_.storage().nbytes()) == bytes();
}

void Slab::allocate() {
  const c10::InferenceMode writable(false);
  flat_ = at::empty({elements_}, options_);
  for (Slot& slot : slots_)
    slot.view = flat_.as_strided(slot.sizes, slot.strides, slot.offset);
  pieces_ = elements_ == 0 ? std::vector<at::Tensor>() : flat_.tensor_split(pieceCount_);
  ownReferences_ = flat_.storage().use_count();
}

// Backward nodes run on the streams of their forwards, which need not be the one that packs.
void Slab::awaitContributions() const {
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

void Slab::pack(double scale) {
  const at::AutoDispatchBelowADInplaceOrView untracked;
  const at::Tensor factor = at::native::wrapped_scalar_tensor(scale);
  hadMisfit_ = false;
  for (Slot& slot : slots_) {
    const bool isFit = fits(slot);
    hadMisfit_ |= !isFit;
    if (const at::Tensor source = slot.gradient->takeForPacking(); isFit && source.defined())
      at::mul_out(slot.view, source, factor);
    else
      slot.view.zero_();
  }
}

} // namespace gradplan
