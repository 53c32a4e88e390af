#pragma once

#include "runtime/torch/group_message.h"
#include "runtime/torch/side_channel.h"

#include <llvm/ADT/StringRef.h>

#include <variant>

namespace gradplan {

/// The one seam to c10d. Gradients travel over the trainer's group. The runtime's own messages
/// take the side channel if there is one, and else the group as well. All ranks make the same calls
/// in the same order.
class Channel {
public:
  /// A message that is being merged with those of the other ranks. A lone rank's is just its words.
  using Merge = std::variant<Words, std::future<Words>, GroupMessage>;

  /// A collective. `device` is where backward runs, and `makeBackend` may be empty.
  Channel(const Group& group, const SideBackendFactory& makeBackend, c10::Device device);

  const Group& group() const { return group_; }
  /// Whether a collective on `other` takes all of the group's ranks.
  bool isWithin(const c10d::ProcessGroup& other) const;
  /// Rises with each channel of the group, and is the same on all ranks.
  int64_t generation() const { return generation_; }

  /// Among the ranks that answer. In a group of torch's `fake` backend, that is this one alone.
  int rank() const { return isAlone_ ? 0 : group_->getRank(); }
  int size() const { return isAlone_ ? 1 : group_->getSize(); }
  /// What turns a sum over the ranks into their mean.
  double share() const { return 1.0 / divisor_.value_or(group_->getSize()); }
  void divideBy(std::optional<int> ranks) { divisor_ = ranks; }
  /// The group's, which its owner may change at any time.
  std::chrono::milliseconds timeout() const;
  /// These are null if there is none.
  c10d::Store* store() const { return store_.get(); }
  SideChannel* side() const { return side_.get(); }

  /// Starts an in-place all-reduce on the tensor's device.
  Work reduce(const at::Tensor& tensor, c10d::ReduceOp::RedOpType op = c10d::ReduceOp::SUM) const;
  /// The same for a contiguous tensor, in pieces within the cap, and waits for them.
  void reduceNow(const at::Tensor& tensor, c10d::ReduceOp::RedOpType op,
                 std::optional<int64_t> capBytes) const;
  /// Each rank's tensor, all of one shape, on that tensor's device.
  std::vector<at::Tensor> gather(const at::Tensor& tensor) const;
  /// Makes the result safe to read: on a device, for the current stream.
  void wait(const Work& work) const;

  Merge merge(Words words, Combine combine) const;
  /// Whether `receive` is worth calling now. Over the group, waiting longer would gain nothing.
  static bool isDue(const Merge& merge);
  /// Waits until the group's timeout, an interrupt, or the news that a rank has failed.
  Words receive(Merge merge) const;

  Words maxOverRanks(Words numbers) const;
  /// Each rank's numbers, of which all give the same count.
  std::vector<Words> gatherNumbers(llvm::ArrayRef<int64_t> numbers) const;
  /// The text of `root`, whose size all ranks know.
  std::string broadcastText(llvm::StringRef text, int64_t size, int root) const;

  /// Call a few times a second while waiting. Throws on an interrupt, or if a rank has failed.
  void checkWhileWaiting() const;

private:
  Group group_;
  c10::Device device_;
  bool isAlone_;
  /// Whether waiting for one of the group's collectives holds up the thread, as under Gloo.
  bool waitsOnHost_;
  int64_t generation_ = 0;
  std::optional<int> divisor_;
  c10::intrusive_ptr<c10d::Store> store_;
  std::unique_ptr<SideChannel> side_;
};

/// Bytes as words, with zeros after them, and back.
Words toWords(llvm::ArrayRef<uint8_t> bytes);
void copyFromWords(const Words& words, llvm::MutableArrayRef<uint8_t> bytes);

} // namespace gradplan
