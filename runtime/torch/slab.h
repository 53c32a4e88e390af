#pragma once

#include "planner/schedule/cost_model.h"
#include "runtime/torch/channel.h"
#include "runtime/torch/gradient.h"

namespace gradplan {

/// The strides that a parameter's dense gradient gets.
at::DimVector gradientStrides(const at::Tensor& parameter);

/// The flat memory in which one bucket's gradients are averaged.
class Slab {
public:
  /// What the gradients may do with the memory.
  enum class Memory : uint8_t {
    /// Nothing. The means are copied back.
    Private,
    /// Point into it between rounds, which saves that copy.
    Lent,
    /// Move into it at the launch, so that they never take memory twice.
    Shared,
  };

  /// Lays the gradients out for their parameters as they are now. Takes no memory until a launch.
  Slab(llvm::ArrayRef<Gradient*> gradients, uint32_t pieces, Memory memory,
       std::optional<at::ScalarType> wireType = std::nullopt);

  int64_t bytes() const { return elements_ * static_cast<int64_t>(options_.dtype().itemsize()); }
  int64_t wireBytes() const {
    return wireType_ ? elements_ * static_cast<int64_t>(c10::elementSize(*wireType_)) : bytes();
  }

  /// Copies the gradients in, with zeros for those that are missing, and returns the memory.
  const at::Tensor& pack(double scale);
  /// Packs, and starts to average.
  void launch(const Channel& channel);
  /// Issues the same collectives on zeros, and leaves the gradients alone.
  void launchBlank(const Channel& channel);
  /// Makes the means safe to read on the current stream.
  void wait();
  /// Puts the current CUDA stream behind its collectives. Only NCCL lets the host go on meanwhile.
  void fence() const;
  /// Whether one of its collectives is still running, or has failed.
  bool isStuck() const;
  /// Call after a launch. On a device, that is as soon as its collectives are queued.
  void whenDone(std::function<void()> callback) const;
  const at::Tensor& mean(size_t index) const { return views_[index]; }
  /// Whether the mean holds a part of the gradient that `.grad` no longer does, on any rank.
  bool holdsOnlyCopy(size_t index) const { return movesIn(index) && fits(slots_[index]); }
  /// Makes a gradient its mean. Call it after `wait`.
  void publish(size_t index);

  /// Whether a parameter had been cast, moved or reshaped at the latest launch, and went as zeros.
  bool hadMisfit() const { return hadMisfit_; }

private:
  struct Slot {
    Gradient* gradient;
    at::DimVector sizes;
    at::DimVector strides;
  };

  bool fits(const Slot& slot) const;
  bool movesIn(size_t index) const;
  /// Makes sure of memory that nothing else uses, but for `residents` that are about to move in.
  void claimMemory(size_t residents);
  void awaitContributions() const;
  void send(const Channel& channel);

  std::vector<Slot> slots_;
  at::TensorOptions options_;
  int64_t elements_ = 0;
  uint32_t pieceCount_;
  Memory memory_;
  std::optional<at::ScalarType> wireType_;

  at::Tensor flat_;
  std::vector<at::Tensor> views_;
  std::vector<at::Tensor> pieces_;
  /// How many tensors point into `flat_` when none has been handed out.
  size_t ownReferences_ = 0;
  /// The narrower copy of `flat_` that is on its way, if any.
  at::Tensor wire_;
  std::vector<Work> works_;
  bool hadMisfit_ = false;
};

} // namespace gradplan
