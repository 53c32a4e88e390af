#include "runtime/torch/gradient.h"

#include "planner/trace/model.h"

#include <ATen/ATen.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/utils/grad_layout_contract.h>
#include <torch/csrc/autograd/variable.h>

#include <bit>

namespace gradplan {
namespace {

int64_t versionOf(const at::Tensor& tensor) {
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  return tensor.defined() && !impl.is_inference() ? impl.version_counter().current_version() : 0;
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
  isAccumulating = true;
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
  if (wasEmpty_) {
    // Both stamps refer to the last round's tensor. Dropping them together saves a cache miss.
    settled_ = Stamp();
    allocated_ = Stamp(value());
    isFresh_ = true;
  }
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
  if (!device.is_cpu())
    stream_ = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

at::Tensor Gradient::takeForPacking() {
  packed_ = Stamp(value());
  const at::Tensor dense = isDense() || isSparse() ? denseValue() : at::Tensor();
  return table ? table->snapshot(dense) : dense;
}

bool Gradient::isOurs() const {
  return isDense() && allocated_.isOf(value()) && !value().is_view();
}

// Hooks must see the local gradient. Another wrapper's count among them.
bool Gradient::canMove() const {
  namespace autograd = torch::autograd::impl;
  if (isAccumulating)
    return false;
  const auto accumulator = autograd::try_get_grad_accumulator(parameter_);
  if (accumulator &&
      (accumulator->pre_hooks().size() > 1 || accumulator->post_hooks().size() > 1 ||
       !autograd::hooks(parameter_).empty() || autograd::post_acc_grad_hooks(parameter_)))
    return false;
  return !table && (!value().defined() ||
                    (isOurs() && !value().requires_grad() && !value().is_conj() &&
                     !value().is_neg() && !value().unsafeGetTensorImpl()->is_python_dispatch() &&
                     value().scalar_type() == gradientType(parameter_)));
}

at::Tensor Gradient::moveInto(const at::Tensor& view) {
  packed_ = Stamp();
  if (!value().defined() || !canMove())
    return {};
  at::Tensor source = value().variable_data();
  contributed_ = hasChanged();
  if (!contributed_)
    unchanged_ = source.is_alias_of(view) ? source.clone() : source;
  settled_ = Stamp();
  away_ = std::exchange(parameter_.mutable_grad(), {});
  away_.set_data(view);
  return source;
}

void Gradient::moveBack() {
  if (!isInBucket())
    return;
  away_.set_data(std::exchange(unchanged_, {}));
  parameter_.mutable_grad() = std::exchange(away_, {});
}

void Gradient::dropMoved() {
  away_.reset();
  unchanged_.reset();
  isAccumulating = false;
}

void Gradient::publish(const at::Tensor& mean, bool mayBorrow) {
  at::Tensor& grad = parameter_.mutable_grad();
  if (isInBucket()) {
    grad = std::exchange(away_, {});
    if (!grad.is_alias_of(mean))
      grad.set_data(mean.clone());
    grad.unsafeGetTensorImpl()->bump_version();
    allocated_ = Stamp(grad);
    return;
  }
  if (!grad.defined() || grad.layout() != mean.layout() || grad.sparse_dim() != mean.sparse_dim()) {
    grad = mayBorrow ? mean.variable_data() : mean.clone();
    allocated_ = Stamp(grad);
    return;
  }
  // The trainer has no claim on memory that autograd has just allocated, so the same tensor can
  // move elsewhere. It must if that memory is shared: autograd can give two parameters one buffer.
  const bool isUnclaimed =
      isFresh_ && isOurs() && grad.key_set() == mean.key_set() && grad.dtype() == mean.dtype();
  if (isUnclaimed && (mayBorrow || grad.storage().use_count() > 1)) {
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
  packed_ = Stamp();
  isFresh_ = false;
  contributed_ = false;
}

} // namespace gradplan
