#include "runtime/buffers/gradient.h"

#include "planner/trace/engine.h"
#include "planner/trace/model.h"
#include "runtime/buffers/pack.h"

#include <ATen/ATen.h>
#include <llvm/ADT/STLExtras.h>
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

Gradient::Stamp::Stamp(const at::Tensor& tensor, int64_t ignored)
    : impl_(tensor.getIntrusivePtr()), version_(versionOf(tensor) - ignored) {}

bool Gradient::Stamp::isOf(const at::Tensor& tensor) const {
  return impl_._unsafe_get_target() == tensor.unsafeGetTensorImpl();
}

bool Gradient::Stamp::matches(const at::Tensor& tensor, int64_t ignored) const {
  return isOf(tensor) && version_ == versionOf(tensor) - ignored;
}

int64_t Gradient::accumulations() const {
  return shared_->empty() || !value().defined()
             ? 0
             : shared_->lookup(engine::versionCounterOf(value()));
}

void Gradient::beforeContribution() {
  GradientWatch::beforeAccumulating(parameter_);
  const bool isEmpty = !value().defined();
  const bool isShared = !isEmpty && !value().unsafeGetTensorImpl()->version_counter().unique();
  accumulation_ = {isEmpty, versionOf(parameter_),
                   isShared ? std::optional(Stamp(value())) : std::nullopt};
  if (parameter_.is_cpu())
    return;
  // A late contribution must not overtake the stream that is packing the earlier ones.
  const c10::Stream accumulating = currentStream(parameter_.device());
  waitForStream(accumulating, stream_.value_or(accumulating));
  stream_ = accumulating;
}

bool Gradient::afterContribution(bool adds) {
  const std::optional<Accumulation> before = std::exchange(accumulation_, std::nullopt);
  if (before && !before->wasEmpty)
    GradientWatch::afterAccumulating(parameter_);
  if (!adds)
    return false;
  contributed_ = true;
  if (before && before->wasEmpty) {
    // Both stamps refer to the last round's tensor. Dropping them together saves a cache miss.
    settled_ = Stamp();
    allocated_ = Stamp(value());
  }
  // Any further write was a hook's, and may have been to another gradient.
  if (before && before->shared && before->shared->matches(value(), 1))
    (*shared_)[engine::versionCounterOf(value())] += 1;
  if (table)
    table->forgetParts();
  return !value().defined() || (before && versionOf(parameter_) != before->parameterVersion);
}

std::optional<c10::Stream> Gradient::handTo(c10::Stream packing) {
  if (parameter_.device() != packing.device())
    return std::nullopt;
  const std::optional<c10::Stream> producing = std::exchange(stream_, packing);
  if (!producing || *producing == packing)
    return std::nullopt;
  if (isDense())
    recordStream(value(), packing);
  return producing;
}

at::Tensor Gradient::takeForPacking() {
  packed_ = Stamp(value(), accumulations());
  const at::Tensor dense = isDense() || isSparse() ? denseValue() : at::Tensor();
  return table ? table->snapshot(dense) : dense;
}

// A split table's rows are compared by value.
void Gradient::watchForWrites() {
  // A job that writes through old addresses shows it early. On a device, each sample costs a wait.
  launches_ += 1;
  const bool isSample = launches_ == 1 || (parameter_.is_cpu() && std::has_single_bit(launches_));
  if (table || !isDense() || !value().has_storage() ||
      value().unsafeGetTensorImpl()->is_python_dispatch())
    return;
  const auto wasInSight = [&] {
    return !isOurs() || settled_.isOf(value()) ||
           torch::autograd::impl::post_acc_grad_hooks(parameter_);
  };
  writes_.emplace(value(), hasOldAddressWriter_ || (isSample && wasInSight()));
}

bool Gradient::mayBeWrittenUnseen() const {
  if (!writes_)
    return false;
  if (writes_->mayBeWritten(value()))
    return true;
  const bool differs = writes_->hasOtherValues(value());
  hasOldAddressWriter_ |= differs && !hasChangedSincePacked();
  return differs;
}

bool Gradient::isOurs() const {
  return isDense() && allocated_.isOf(value()) && !value().is_view();
}

// Hooks must see the local gradient. Another wrapper's count among them.
bool Gradient::canMove() const {
  namespace autograd = torch::autograd::impl;
  if (accumulation_)
    return false;
  const auto accumulator = autograd::try_get_grad_accumulator(parameter_);
  if (accumulator &&
      (accumulator->pre_hooks().size() > 1 || accumulator->post_hooks().size() > 1 ||
       !autograd::hooks(parameter_).empty() || autograd::post_acc_grad_hooks(parameter_)))
    return false;
  return !table && (!value().defined() || isPlain());
}

bool Gradient::isPlain() const {
  return isOurs() && !value().requires_grad() && !value().is_conj() && !value().is_neg() &&
         !value().unsafeGetTensorImpl()->is_python_dispatch() &&
         value().scalar_type() == gradientType(parameter_);
}

void Gradient::resideIn(const at::Tensor& view) const {
  const at::NoGradGuard noGrad;
  view.copy_(value());
  if (!view.is_cpu())
    recordStream(value(), currentStream(view.device()));
  value().set_data(view);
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
  accumulation_.reset();
}

bool Gradient::takesPlainCopyOf(const at::Tensor& mean) const {
  return value().defined() && !isInBucket() && hasSameLayout(mean, value());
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
  grad.copy_(mean);
  // Autograd lets the strides of one-element dimensions differ from the parameter's.
  if (isDense() && grad.strides() != mean.strides() &&
      torch::autograd::utils::obeys_layout_contract(grad, mean))
    grad.unsafeGetTensorImpl()->set_sizes_and_strides(mean.sizes(), mean.strides());
}

void Gradient::settle(std::optional<bool> copied) {
  isCopied = copied.value_or(isCopied);
  settled_ = Stamp(value());
  packed_ = Stamp();
  stopWatching();
  stream_.reset();
  contributed_ = false;
}

void separateOverlapping(llvm::ArrayRef<const Gradient*> gradients) {
  struct Span {
    const c10::StorageImpl* storage;
    int64_t begin;
    int64_t end;
    const Gradient* gradient;
  };
  std::vector<Span> spans;
  for (const Gradient* gradient : gradients) {
    const at::Tensor& value = gradient->value();
    if (!gradient->isOurs() || !value.has_storage() || value.storage().use_count() == 1)
      continue;
    const int64_t begin = value.storage_offset() * value.element_size();
    spans.push_back({value.storage().unsafeGetStorageImpl(), begin,
                     begin + (value.numel() * value.element_size()), gradient});
  }
  std::ranges::sort(spans, {},
                    [](const Span& span) { return std::pair(span.storage, span.begin); });
  for (size_t i = 1, kept = 0; i < spans.size(); ++i) {
    const at::Tensor& value = spans[i].gradient->value();
    if (spans[i].storage != spans[kept].storage || spans[i].begin >= spans[kept].end)
      kept = i;
    else if (!value.is_same(spans[kept].gradient->value())) // Or it is in two wrappers.
      value.set_data(value.clone());
  }
}

} // namespace gradplan
