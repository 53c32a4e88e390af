#pragma once

#include "runtime/c10d/side/side_channel.h"
#include "runtime/c10d/store_rendezvous.h"
#include "runtime/protocol/transport.h"

namespace gradplan {

/// The collectives of one process group. Tensors travel over the group itself. The protocol's
/// messages take the side channel if there is one, and else the group as well.
class Channel final : public SessionTransport {
public:
  /// A collective. `device` is where backward runs, and `makeBackend` may be empty.
  Channel(const Group& group, const SideBackendFactory& makeBackend, c10::Device device);

  const Group& group() const { return group_; }
  /// Whether a collective on `other` takes all of the group's ranks.
  bool isWithin(const c10d::ProcessGroup& other) const;
  int64_t generation() const override { return generation_; }

  /// Among the ranks that answer. In a group of torch's `fake` backend, that is this one alone.
  int rank() const override { return isAlone_ ? 0 : group_->getRank(); }
  int size() const override { return isAlone_ ? 1 : group_->getSize(); }
  int nominalSize() const override { return group_->getSize(); }
  /// The group's, which its owner may change at any time.
  std::chrono::milliseconds timeout() const;

  /// Starts an in-place all-reduce on the tensor's device.
  Work reduce(const at::Tensor& tensor, c10d::ReduceOp::RedOpType op = c10d::ReduceOp::SUM) const;
  /// The same for a contiguous tensor, in pieces within the cap, and waits for them.
  void reduceNow(const at::Tensor& tensor, c10d::ReduceOp::RedOpType op,
                 std::optional<int64_t> capBytes) const;
  /// Each rank's tensor, all of one shape, on that tensor's device.
  std::vector<at::Tensor> gather(const at::Tensor& tensor) const;
  /// Makes the result safe to read: on a device, for the current stream.
  void wait(const Work& work) const;

  /// Its wait ends at the group's timeout, an interrupt, or the news that a rank has failed.
  std::unique_ptr<Message> merge(Words words, Combine combine) const override;

  // These are in meetings.cpp.

  void moveTo(Position position) override;
  /// Warns after 30 s, and throws at the group's timeout.
  bool meet(Position position) override;
  /// If not, `meet` takes for granted that all ranks come.
  bool canMeet() const { return isAlone_ || side_ || inStore_; }
  bool canAttendAll() const override { return side_ != nullptr; }
  void attendAll(bool on) override;
  std::optional<int> findLostRank() override;
  void giveUp() override;

  /// Null if there is none.
  SideChannel* side() const { return side_.get(); }

private:
  class Pending;

  /// Call a few times a second while waiting. Throws on an interrupt, or if a rank has failed.
  void checkWhileWaiting() const;
  /// Returns nothing at the group's timeout.
  std::optional<Rendezvous::Outcome> attend(auto& rendezvous, Position position) const;

  Group group_;
  c10::Device device_;
  bool isAlone_;
  /// Whether waiting for one of the group's collectives holds up the thread, as under Gloo.
  bool waitsOnHost_;
  int64_t generation_ = 0;
  std::unique_ptr<SideChannel> side_;
  std::optional<StoreRendezvous> inStore_;
};

/// The length of the pieces in which a flat tensor is sent: about `pieces` equal ones, within the
/// cap, and aligned unless the cap is too small for that.
int64_t pieceLength(int64_t elements, int64_t elementBytes, std::optional<int64_t> capBytes,
                    uint32_t pieces = 1);

} // namespace gradplan
