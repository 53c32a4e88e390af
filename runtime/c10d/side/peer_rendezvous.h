#pragma once

#include "runtime/c10d/side/mailbox.h"
#include "runtime/protocol/messages/rendezvous.h"

#include <condition_variable>
#include <set>

namespace gradplan {

/// A `Rendezvous` over the side channel, whose threads answer for a rank that is blocked in a
/// collective. Any thread may call any method.
class PeerRendezvous {
public:
  /// Connects to the peers, and throws if it cannot.
  PeerRendezvous(const c10::intrusive_ptr<c10d::Backend>& backend, llvm::SmallVector<Hop> hops,
                 llvm::ArrayRef<int> peers, int tag);

  /// Calls one of the `Rendezvous`'s methods.
  void locked(auto method, auto... arguments) {
    const std::scoped_lock lock(mutex_);
    (rendezvous_.*method)(arguments...);
  }

  void arrive(Position position) { locked(&Rendezvous::arrive, position); }
  /// Nothing if it is still undecided after `limit`. Throws a LostContact if a peer has died.
  std::optional<Rendezvous::Outcome> awaitOutcome(std::chrono::microseconds limit);

private:
  void hear(int peer, std::optional<Mailbox::Notice> notice);

  std::mutex mutex_;
  std::condition_variable heard_;
  Rendezvous rendezvous_;
  std::set<int> closed_;
  /// Last, so that its threads end first.
  Mailbox mailbox_;
};

} // namespace gradplan
