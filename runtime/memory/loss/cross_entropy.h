#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace gradplan {

/// The arguments of `aten::cross_entropy_loss`.
struct CrossEntropy {
  /// Whether it has many rows of logits and a class for each, in tensors of the ordinary kind.
  bool canRunInChunks() const;

  at::Tensor runWhole() const;
  /// Works on a few rows at a time, and again in backward. `logits` has the values of `input`,
  /// perhaps in a narrower type, and is all that is saved of them. The loss's node calls
  /// `beforeBackward` before it allocates.
  at::Tensor runInChunks(const at::Tensor& logits, std::function<void()> beforeBackward) const;

  at::Tensor input;
  at::Tensor target;
  /// Of each class. It may be undefined.
  at::Tensor weight;
  int64_t reduction;
  int64_t ignoreIndex;
  double smoothing;
};

/// For smaller logits, chunks cost more in launches than they save.
inline constexpr int64_t kLeastChunkedLogits = 1 << 20;

} // namespace gradplan
