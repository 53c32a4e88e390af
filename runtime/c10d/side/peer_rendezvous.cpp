#include "runtime/c10d/side/peer_rendezvous.h"

namespace gradplan {

PeerRendezvous::PeerRendezvous(const c10::intrusive_ptr<c10d::Backend>& backend,
                               llvm::SmallVector<Hop> hops, llvm::ArrayRef<int> peers, int tag)
    : rendezvous_(std::move(hops),
                  [this](int peer, Rendezvous::Notice notice) {
                    mailbox_.send(peer, {static_cast<int64_t>(notice.kind), notice.position});
                  }),
      mailbox_(backend, peers, tag) {
  mailbox_.listen(std::bind_front(&PeerRendezvous::hear, this));
}

void PeerRendezvous::hear(int peer, std::optional<Mailbox::Notice> notice) {
  const std::scoped_lock lock(mutex_);
  if (notice)
    rendezvous_.hear(peer, {static_cast<Rendezvous::Notice::Kind>((*notice)[0]), (*notice)[1]});
  else
    closed_.insert(peer);
  heard_.notify_all();
}

std::optional<Rendezvous::Outcome> PeerRendezvous::awaitOutcome(std::chrono::microseconds limit) {
  std::unique_lock lock(mutex_);
  const auto isOver = [&] {
    const std::optional<int> peer = rendezvous_.awaitedPeer();
    return !peer || closed_.contains(*peer);
  };
  if (!heard_.wait_for(lock, limit, isOver))
    return std::nullopt;
  // One that had only finished would have said so.
  if (rendezvous_.awaitedPeer())
    throw LostContact("a connection has closed");
  return rendezvous_.outcome();
}

} // namespace gradplan
