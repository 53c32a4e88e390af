#include "runtime/torch/gradient.h"

#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/autograd/utils/grad_layout_contract.h>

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
}

bool Gradient::afterContribution() {
  contributed_ = true;
  if (wasEmpty_)
    fresh_ = Stamp(value());
  const c10::Device device = parameter_.device();
  stream_ = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  return !value().defined() || versionOf(parameter_) != parameterVersion_;
}

void Gradient::publish(const at::Tensor& mean) {
  at::Tensor& grad = parameter_.mutable_grad();
  if (!grad.defined() || grad.layout() != mean.layout()) {
    grad = mean.variable_data();
    return;
  }
  // Nothing else can point into memory that autograd has just allocated and no view shares, so the
  // same tensor can move to the mean's memory instead of copying from it.
  if (isDense() && fresh_.isOf(grad) && grad.storage().use_count() == 1 && !grad.is_view() &&
      grad.key_set() == mean.key_set() && grad.dtype() == mean.dtype()) {
    grad.set_data(mean);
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
