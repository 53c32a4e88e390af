#include "runtime/torch/gradient.h"

#include <ATen/ATen.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/autograd/utils/grad_layout_contract.h>
#include <torch/csrc/autograd/variable.h>

#include <bit>

namespace gradplan {
namespace {

int64_t versionOf(const at::Tensor& tensor) {
  return tensor.defined() && !tensor.is_inference() ? tensor._version() : 0;
}

} // namespace

Gradient::Stamp::Stamp(const at::Tensor& tensor)
    : impl_(tensor.getIntrusivePtr()), version_(versionOf(tensor)) {}

bool Gradient::Stamp::isOf(const at::Tensor& tensor) const {
  return impl_._unsafe_get_target() == tensor.unsafeGetTensorImpl();
}

bool Gradient::Stamp::matches(const at::Tensor& tensor) const {
  return isOf(tensor) && version_ == versionOf(tensor);
}

void Gradient::beforeContribution() {
  wasEmpty_ = !value().defined();
  parameterVersion_ = versionOf(parameter_);
  // Fused optimizers and writes to `.data` leave the version alone, so only the values show them.
  // Comparing is slow, and is done ever more rarely.
  if (torch::autograd::impl::post_acc_grad_hooks(parameter_) &&
      std::has_single_bit(++hookedContributions_))
    parameterBeforeHooks_ = parameter_.detach().clone();
}

bool Gradient::afterContribution() {
  contributed_ = true;
  if (wasEmpty_)
    fresh_ = Stamp(value());
  if (table)
    table->forgetParts();
  noteStream();

  const at::Tensor before = std::exchange(parameterBeforeHooks_, {});
  return !value().defined() || versionOf(parameter_) != parameterVersion_ ||
         (before.defined() && !at::allclose(before, parameter_.detach(), 0, 0, /*equal_nan=*/true));
}

void Gradient::addDensePart(const at::Tensor& part) {
  if (table)
    table->addDensePart(part);
  noteStream();
}

void Gradient::noteStream() {
  const c10::Device device = parameter_.device();
  stream_ = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

at::Tensor Gradient::takeForPacking() {
  packed_ = Stamp(value());
  const at::Tensor dense = isDense() || isSparse() ? denseValue() : at::Tensor();
  return table ? table->snapshot(dense) : dense;
}

void Gradient::publish(const at::Tensor& mean, bool mayBorrow) {
  at::Tensor& grad = parameter_.mutable_grad();
  if (!grad.defined() || grad.layout() != mean.layout() || grad.sparse_dim() != mean.sparse_dim()) {
    grad = mayBorrow ? mean.variable_data() : mean.clone();
    return;
  }
  // The trainer has no claim on memory that autograd has just allocated, so the same tensor can
  // move elsewhere. It must if that memory is shared: autograd can give two parameters one buffer.
  const bool canMove = isDense() && fresh_.isOf(grad) && !grad.is_view() &&
                       grad.key_set() == mean.key_set() && grad.dtype() == mean.dtype();
  if (canMove && (mayBorrow || grad.storage().use_count() > 1)) {
    grad.set_data(mayBorrow ? mean : mean.clone());
    grad.unsafeGetTensorImpl()->bump_version();
    return;
  }
  grad.copy_(mean);
  // Autograd lets the strides of one-element dimensions differ from the parameter's.
  if (isDense() && grad.strides() != mean.strides() &&
      torch::autograd::utils::obeys_layout_contract(grad, mean))
    grad.unsafeGetTensorImpl()->set_sizes_and_strides(mean.sizes(), mean.strides());
}

void Gradient::settle() {
  settled_ = Stamp(value());
  fresh_ = Stamp();
  contributed_ = false;
}

} // namespace gradplan
