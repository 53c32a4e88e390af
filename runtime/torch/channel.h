#pragma once

#include "gradplan/data_parallel.h"
#include "runtime/torch/waiting.h"

#include <llvm/ADT/ArrayRef.h>
#include <llvm/ADT/StringRef.h>

#include <atomic>

namespace gradplan {

/// The one seam to c10d. Gradients travel over the caller's group or a stand-in for it, and the
/// runtime's own messages over a host backend. All ranks make the same calls in the same order.
class Channel {
public:
  /// A small message that is being merged with those of the other ranks.
  class Merge {
  public:
    bool isDone() const { return work_->isCompleted(); }
    /// Waits, and overwrites `bytes` with the result.
    void receive(llvm::MutableArrayRef<uint8_t> bytes) const;

  private:
    friend Channel;
    at::Tensor message_;
    Work work_;
  };

  /// A collective. `device` is where backward runs.
  Channel(const Group& group, const HostBackendFactory& makeHostBackend, c10::Device device);

  const Group& group() const { return group_; }
  /// How many channels this group's store has had before. It is the same on all ranks.
  int64_t generation() const { return generation_; }

  int rank() const { return host_->getRank(); }
  int size() const { return host_->getSize(); }
  /// What turns a sum over the ranks into their mean.
  double share() const { return 1.0 / divisor_.value_or(size()); }
  void divideBy(std::optional<int> ranks) { divisor_ = ranks; }
  /// The group's, which its owner may change at any time.
  std::chrono::milliseconds timeout() const;
  bool usesNccl() const { return usesNccl_; }
  c10d::Store& store() const { return *store_; }
  c10::intrusive_ptr<c10d::Store> sharedStore() const { return store_; }

  /// Starts an in-place all-reduce on the tensor's device.
  Work reduce(const at::Tensor& tensor, c10d::ReduceOp::RedOpType op = c10d::ReduceOp::SUM) const;
  /// The same for a contiguous tensor, in pieces within the cap, and waits for them.
  void reduceNow(const at::Tensor& tensor, c10d::ReduceOp::RedOpType op,
                 std::optional<int64_t> capBytes) const;
  /// Each rank's tensor, all of one shape, on that tensor's device.
  std::vector<at::Tensor> gather(const at::Tensor& tensor) const;

  Merge merge(llvm::ArrayRef<uint8_t> bytes, c10d::ReduceOp::RedOpType op) const;
  /// Whether a backend of our own is still waiting for another rank.
  bool isBusy() const;
  bool isSameOnAllRanks(uint64_t number) const;
  /// Each rank's numbers, of which all give the same count.
  std::vector<std::vector<int64_t>> gatherNumbers(llvm::ArrayRef<int64_t> numbers) const;
  /// The text of `root`, whose size all ranks know.
  std::string broadcastText(llvm::StringRef text, int64_t size, int root) const;

private:
  Group group_;
  int64_t generation_;
  bool usesNccl_;
  std::optional<int> divisor_;
  c10::intrusive_ptr<c10d::Store> store_;
  c10::intrusive_ptr<c10d::Backend> host_;
  mutable Work latestMessage_;
  /// Reduces in the place of the group's Gloo where that would spin: see `BatchPolicy`.
  c10::intrusive_ptr<c10d::Backend> standIn_;
  /// Counted, because even a weak pointer to a work keeps its tensor alive.
  std::shared_ptr<std::atomic<int>> runningOnStandIn_ = std::make_shared<std::atomic<int>>(0);
};

} // namespace gradplan
