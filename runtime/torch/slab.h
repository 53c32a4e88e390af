#pragma once

#include "runtime/torch/channel.h"
#include "runtime/torch/gradient.h"

namespace gradplan {

/// The strides that a parameter's dense gradient gets.
at::DimVector gradientStrides(const at::Tensor& parameter);

/// The flat memory in which one bucket's gradients are averaged.
class Slab {
public:
  /// Lays the gradients out for their parameters as they are now. One that `lends` lets them point
  /// into its memory between rounds, which saves a copy.
  Slab(llvm::ArrayRef<Gradient*> gradients, uint32_t pieces, bool lends);

  int64_t bytes() const { return elements_ * static_cast<int64_t>(options_.dtype().itemsize()); }

  /// Copies the gradients in, with zeros for those that are missing, and starts to average them.
  void launch(const Channel& channel);
  /// Makes the means safe to read on the current stream.
  void wait();
  const at::Tensor& mean(size_t index) const { return slots_[index].view; }
  /// Makes a gradient its mean. Call it after `wait`.
  void publish(size_t index) { slots_[index].gradient->publish(slots_[index].view, lends_); }

  /// Whether a parameter had been cast, moved or reshaped at the latest launch, and went as zeros.
  bool hadMisfit() const { return hadMisfit_; }

private:
  struct Slot {
    Gradient* gradient;
    at::DimVector sizes;
    at::DimVector strides;
    int64_t offset;
    at::Tensor view;
  };

  bool fits(const Slot& slot) const;
  void allocate();
  bool ownsMemory() const;
  void awaitContributions() const;
  void pack(double scale);

  std::vector<Slot> slots_;
  at::TensorOptions options_;
  int64_t elements_ = 0;
  uint32_t pieceCount_;
  bool lends_;

  at::Tensor flat_;
  std::vector<at::Tensor> pieces_;
  /// How many tensors point into `flat_` when none has been handed out.
  size_t ownReferences_ = 0;
  std::vector<Work> works_;
  bool hadMisfit_ = false;
};

} // namespace gradplan
