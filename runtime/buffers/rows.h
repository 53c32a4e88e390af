#pragma once

#include "runtime/c10d/channel.h"
#include "runtime/device/streams.h"

namespace gradplan {

/// A table whose bucket, if it has one, carries only the dense part of its gradient.
///
/// The rows to send late are found by comparing the final gradient with what was sent. That is
/// right whatever hooks, lookups or skipped branches did in between; at worst it finds all rows.
class SplitTable {
public:
  /// Takes the memory for the copy, unless it has such already.
  void reserve(at::IntArrayRef sizes, const at::TensorOptions& options);
  /// Copies a dense use's gradient, before autograd has summed it into `.grad`.
  void addDensePart(const at::Tensor& part);
  /// Call when autograd has done so.
  void forgetParts();
  /// Forgets the snapshot too. Its memory stays: fresh pages would cost more than the copy does.
  void clear() { holds_ = Holds::Nothing; }

  /// What the bucket is to carry: the dense `gradient` with the parts that it has yet to get. Here
  /// and below, an undefined tensor stands for zeros.
  at::Tensor snapshot(const at::Tensor& gradient);

  /// A collective. Turns `mean` from the mean of the snapshots into that of the ranks' `gradient`,
  /// which may be the same tensor. Returns how many rows that took.
  int64_t sendChangedRows(const Channel& channel, const at::Tensor& gradient,
                          const at::Tensor& mean, std::optional<int64_t> capBytes);

private:
  enum class Holds : uint8_t { Nothing, Parts, Snapshot, SnapshotOfZeros };

  void add(const at::Tensor& part);
  at::Tensor sent();

  at::Tensor sum_;
  /// Each dense use comes on the stream of its forward.
  BufferOrder order_;
  Holds holds_ = Holds::Nothing;
};

} // namespace gradplan
