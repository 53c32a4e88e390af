#pragma once

#include "runtime/buffers/gradient_watch.h"
#include "runtime/buffers/rows.h"

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>
#include <llvm/ADT/DenseMap.h>

#include <optional>

namespace gradplan {

/// For each version counter that gradients share, as views of one flat buffer do, how often
/// autograd has accumulated into one of them in this pass. That leaves the others as they were.
using SharedVersions = llvm::DenseMap<const void*, int64_t>;

/// One parameter's `.grad`, and what has happened to it since the last round.
///
/// During backward no collective runs on the memory of a live `.grad`, so a late contribution
/// cannot race with one. A bucket either carries a copy, or takes the tensor away until the round
/// ends.
class Gradient {
public:
  Gradient(at::Tensor parameter, SharedVersions& shared)
      : parameter_(std::move(parameter)), shared_(&shared) {}

  const at::Tensor& parameter() const { return parameter_; }
  /// `Tensor::grad` would check each time that the parameter is a leaf.
  const at::Tensor& value() const { return parameter_.mutable_grad(); }
  bool isDense() const { return value().defined() && value().layout() == at::kStrided; }
  bool isSparse() const { return value().defined() && value().is_sparse(); }

  /// Undefined if there is none.
  at::Tensor denseValue() const { return isSparse() ? value().to_dense() : value(); }

  /// Set while the plan splits this parameter.
  std::optional<SplitTable> table;

  /// Called around autograd's accumulation, on its thread and stream. The second returns whether
  /// a hook in between bumped the parameter's version or cleared its gradient.
  void beforeContribution();
  bool afterContribution(bool adds);
  /// Call before `packing` reads it. Returns another stream that this one must wait for, if any.
  std::optional<c10::Stream> handTo(c10::Stream packing);

  bool hasContribution() const { return contributed_; }
  /// Whether autograd or the trainer has touched it since `settle`. A write through `.data`, or by
  /// a kernel, does not show.
  bool hasChanged() const { return contributed_ || !settled_.matches(value()); }

  /// What a bucket that goes now is to carry. Undefined for zeros.
  at::Tensor takeForPacking();
  bool hasChangedSincePacked() const { return !packed_.matches(value(), accumulations()); }
  /// Call these around the launch of its bucket. Writes that bump no version are noticed from then
  /// until the round or the pass ends.
  void beforeLaunch() const { GradientWatch::beforeKnownAccess(value()); }
  void afterLaunch() const { GradientWatch::afterKnownAccess(value()); }
  void watchForWrites();
  bool mayBeWrittenUnseen() const;
  void stopWatching() { writes_.reset(); }

  /// Whether nobody could tell if it were taken away for the rest of backward.
  bool canMove() const;
  /// Set while some rank's could not. The same on all ranks.
  bool isCopied = false;
  /// Between rounds, gives a dense one that can move the memory of `view`, with its values.
  void resideIn(const at::Tensor& view) const;
  /// Like `takeForPacking`, but `.grad` is left empty, and its tensor is given the memory of
  /// `view`. One that cannot move stays, and counts as changed since packed.
  at::Tensor moveInto(const at::Tensor& view);
  bool isInBucket() const { return away_.defined(); }
  /// The dense value of one that has not changed, wherever it is now.
  const at::Tensor& unchangedValue() const { return isInBucket() ? unchanged_ : value(); }
  /// Undoes `moveInto` for one that had not changed, and so must not become the mean.
  void moveBack();
  /// Lets go of a tensor that an abandoned round took away.
  void dropMoved();

  /// Whether `publish` would do no more than copy the bytes of `mean` into `.grad`.
  bool takesPlainCopyOf(const at::Tensor& mean) const;
  /// Makes `.grad` equal to `mean`. If it has no memory yet and `mayBorrow`, it shares that.
  void publish(const at::Tensor& mean, bool mayBorrow);
  void settle(std::optional<bool> copied = std::nullopt);

  /// Whether autograd or we allocated it, and not the trainer.
  bool isOurs() const;
  /// Whether it is ours, and its memory holds its values as a bucket would.
  bool isPlain() const;

private:
  /// Identifies a tensor and its contents without keeping them alive.
  class Stamp {
  public:
    /// `ignored` is the part of the version that stands for no change.
    explicit Stamp(const at::Tensor& tensor = {}, int64_t ignored = 0);
    bool isOf(const at::Tensor& tensor) const;
    bool matches(const at::Tensor& tensor, int64_t ignored = 0) const;

  private:
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> impl_;
    int64_t version_;
  };

  /// How things stood before a contribution.
  struct Accumulation {
    bool wasEmpty = false;
    int64_t parameterVersion = 0;
    /// Set if other tensors share the gradient's version counter.
    std::optional<Stamp> shared;
  };

  int64_t accumulations() const;

  at::Tensor parameter_;
  SharedVersions* shared_;
  Stamp settled_;
  Stamp packed_;
  std::optional<GradientWatch> writes_;
  uint64_t launches_ = 0;
  /// Once a write through an address from before the launch is found, values are always compared.
  mutable bool hasOldAddressWriter_ = false;
  /// The latest `.grad` that autograd or we allocated.
  Stamp allocated_;
  /// The tensor that `moveInto` took away, and its values if they are still those of the last
  /// round.
  at::Tensor away_;
  at::Tensor unchanged_;
  /// The latest to use it since the last round, on a device.
  std::optional<c10::Stream> stream_;
  /// Set between our two hooks, when autograd is at `.grad` without the lock.
  std::optional<Accumulation> accumulation_;
  bool contributed_ = false;
};

/// Autograd can give two parameters one buffer, though their means may differ. This gives each
/// its own. Other aliases are left alone, so that they see the mean.
void separateOverlapping(llvm::ArrayRef<const Gradient*> gradients);

} // namespace gradplan
