#pragma once

#include "planner/trace/values.h"

#include <ATen/core/grad_mode.h>
#include <llvm/ADT/DenseMap.h>
#include <llvm/ADT/SmallBitVector.h>

namespace gradplan {

/// Finds the reentrant checkpoints that lose gradients. Their forward runs with gradients off, so a
/// tensor that leaves one other than as its result has no history. That is a leak if the tensor
/// would have had a gradient, and later joins one that has.
class LeakFinder {
public:
  /// `checkpoint` numbers the one that the operator runs in. Operators must not nest.
  void beginOperator(const at::RecordFunction& call, std::optional<size_t> checkpoint) {
    read_.clear();
    inside_.reset();
    if ((!checkpoint && (origins_.empty() || !at::GradMode::is_enabled())) ||
        cutsHistory(call.name()))
      return;
    bool hasHistory = false;
    forEachTensor(inputsOf(call), [&](const at::Tensor& tensor) {
      hasHistory |= tensor.requires_grad();
      if (const auto found = origins_.find(tensor.unsafeGetTensorImpl());
          found != origins_.end() && !tensor.requires_grad())
        read_ |= found->second.checkpoints;
    });
    if (checkpoint && (hasHistory || (*checkpoint < read_.size() && read_.test(*checkpoint))))
      inside_ = checkpoint;
  }

  void endOperator(const at::RecordFunction& call) {
    if (!inside_ && read_.none())
      return;
    Checkpoints origin = read_;
    if (inside_) {
      read_.resize(std::max<size_t>(read_.size(), *inside_ + 1));
      read_.reset(*inside_);
      origin = Checkpoints(read_.size()).set(*inside_);
    }
    forEachTensor(call.outputs(), [&](const at::Tensor& tensor) {
      if (!tensor.is_floating_point() && !tensor.is_complex())
        return;
      if (inside_ || tensor.requires_grad())
        leaks_ |= read_;
      origins_.try_emplace(tensor.unsafeGetTensorImpl(), tensor).first->second.checkpoints = origin;
    });
  }

  bool leaks(size_t checkpoint) const {
    return checkpoint < leaks_.size() && leaks_.test(checkpoint);
  }

private:
  using Checkpoints = llvm::SmallBitVector;

  struct Origin {
    explicit Origin(const at::Tensor& of) : tensor(of.getIntrusivePtr()) {}

    /// Keeps the address from being used again.
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
    Checkpoints checkpoints;
  };

  /// Whether no gradient would pass the operator in any case.
  static bool cutsHistory(std::string_view name) {
    return name.starts_with("aten::detach") || name.starts_with("aten::new_") ||
           name.ends_with("_like");
  }

  /// For each tensor, the checkpoints in which it has lost its history.
  llvm::DenseMap<const c10::TensorImpl*, Origin> origins_;
  /// Of the running operator: those behind its inputs, and the one that its own history is lost in.
  Checkpoints read_;
  std::optional<size_t> inside_;
  Checkpoints leaks_;
};

} // namespace gradplan
