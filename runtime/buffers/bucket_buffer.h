#pragma once

#include "planner/ir/program.h"
#include "runtime/buffers/gradient.h"
#include "runtime/c10d/channel.h"

namespace gradplan {

/// The strides that a parameter's dense gradient gets.
at::DimVector gradientStrides(const at::Tensor& parameter);

struct BufferOptions {
  /// Gradients move into the memory, so that they never take memory twice. Otherwise they are
  /// copied in, and their means are copied back.
  bool asViews = false;
  /// NCCL and fused optimizers are slower on what is not aligned. A communication hook, though,
  /// expects no gaps.
  bool isAligned = true;
  /// A gradient that is alone may be averaged in its own memory. Only for when backward has ended.
  bool mayWorkInPlace = false;
  uint32_t pieces = 1;
  std::optional<int64_t> capBytes;
  std::optional<at::ScalarType> wireType;
};

/// The flat memory in which one bucket's gradients are averaged.
class BucketBuffer {
public:
  /// Lays the gradients out for their parameters as they are now, and takes no memory yet.
  BucketBuffer(llvm::ArrayRef<Gradient*> gradients, const BufferOptions& options);

  /// What the gradients take as they travel, without the gaps.
  int64_t wireBytes() const { return gradientElements_ * wireElementBytes(); }

  /// Takes all the memory that a launch needs. Otherwise the first launch does.
  void reserve();
  /// Gives that memory back, unless gradients live in it.
  void release();

  /// Copies the gradients in, with zeros for those that are missing, and returns the memory.
  const at::Tensor& pack(double scale);
  /// Packs, and starts to average.
  void launch(const Channel& channel);
  /// Issues the same collectives on zeros, and leaves the gradients alone. If they live in the
  /// memory, it sends `spare` instead, which it grows as needed.
  void launchBlank(const Channel& channel, at::Tensor& spare);
  /// Makes the means safe to read on the current stream.
  void wait(const Channel& channel);
  /// Whether one of its collectives is still running, or has failed.
  bool isStuck() const;
  /// Call after a launch. On a device, that is as soon as its collectives are queued.
  void whenDone(std::function<void()> callback) const;
  const at::Tensor& mean(size_t index) const { return views_[index]; }
  /// Whether the mean holds a part of the gradient that `.grad` no longer does, on any rank.
  bool holdsOnlyCopy(size_t index) const { return movesIn(index) && fits(slots_[index]); }
  /// Makes these gradients their means. Call it after `wait`.
  void publish(llvm::ArrayRef<size_t> indices);

  /// Whether a parameter had been cast, moved or reshaped at the latest launch, and went as zeros.
  bool hadMisfit() const { return hadMisfit_; }

private:
  struct Slot {
    Gradient* gradient;
    at::DimVector sizes;
    at::DimVector strides;
    int64_t offset;
  };

  int64_t wireElementBytes() const;
  bool fits(const Slot& slot) const;
  bool movesIn(size_t index) const;
  /// Whether the gradient is a view of ours, or could be made one.
  bool mayReside(size_t index) const;
  /// Whether there is memory that nothing else uses, but for this many `residents`.
  bool isFree(size_t residents) const;
  void allocate();
  /// Takes the gradient's own memory for the buffer, if it can.
  bool workInPlace();
  void divide();
  void useOnCurrentStream();
  void awaitContributions() const;
  void awaitCollectives(const Channel& channel);

  std::vector<Slot> slots_;
  at::TensorOptions options_;
  std::optional<at::ScalarType> wireType_;
  bool asViews_;
  bool mayWorkInPlace_;
  int64_t gradientElements_ = 0;
  int64_t elements_ = 0;
  int64_t pieceLength_;

  at::Tensor flat_;
  std::vector<at::Tensor> views_;
  /// The narrower copy of `flat_` that travels, if there is a wire type.
  at::Tensor wire_;
  std::vector<at::Tensor> pieces_;
  BufferOrder flatOrder_;
  BufferOrder wireOrder_;
  /// How many tensors point into `flat_` when none has been handed out.
  size_t ownReferences_ = 0;
  std::vector<Work> works_;
  bool hadMisfit_ = false;
};

} // namespace gradplan
