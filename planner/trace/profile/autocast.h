#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <llvm/ADT/DenseMap.h>

namespace gradplan {

/// torch has no autocast for the meta device. This casts its tensors as a CPU's or a GPU's would
/// be, while the CPU's autocast is on. A checkpoint restores that for its recompute.
class MetaAutocast {
public:
  explicit MetaAutocast(bool asCpu) : asCpu_(asCpu) {}

  bool applies(const c10::OperatorHandle& op) const;

  /// Casts the arguments at the top of the stack, and calls the operator again.
  void call(const c10::OperatorHandle& op, torch::jit::Stack& stack);

  /// As autocast does, it keeps the casts of trainable weights until its outermost region ends.
  void dropCastsIfOver();

private:
  enum class Policy : uint8_t { Keep, Lower, Float, Widest };

  Policy policyFor(const c10::OperatorHandle& op) const;
  at::Tensor cast(const at::Tensor& tensor, at::ScalarType type);

  bool asCpu_;
  /// Each with its weight, whose address it keeps from being used again.
  llvm::DenseMap<const c10::TensorImpl*, std::pair<at::Tensor, at::Tensor>> casts_;
};

} // namespace gradplan
