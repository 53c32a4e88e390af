#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>
#include <llvm/ADT/DenseMap.h>
#include <llvm/ADT/SmallBitVector.h>

#include <optional>

namespace gradplan {

/// Finds the reentrant checkpoints that lose gradients. Their forward runs with gradients off, so a
/// tensor that leaves one other than as its result has no history. That is a leak if the tensor
/// would have had a gradient, and later joins one that has.
class LeakFinder {
public:
  /// `checkpoint` numbers the one that the operator runs in. Operators must not nest.
  void beginOperator(const at::RecordFunction& call, std::optional<size_t> checkpoint);
  void endOperator(const at::RecordFunction& call);

  bool leaks(size_t checkpoint) const;

private:
  using Checkpoints = llvm::SmallBitVector;

  struct Origin {
    explicit Origin(const at::Tensor& of) : tensor(of.getIntrusivePtr()) {}

    /// Keeps the address from being used again.
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
    Checkpoints checkpoints;
  };

  /// For each tensor, the checkpoints in which it has lost its history.
  llvm::DenseMap<const c10::TensorImpl*, Origin> origins_;
  /// Of the running operator: those behind its inputs, and the one that its own history is lost in.
  Checkpoints read_;
  std::optional<size_t> inside_;
  Checkpoints leaks_;
};

} // namespace gradplan
