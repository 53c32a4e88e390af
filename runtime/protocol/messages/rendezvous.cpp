#include "runtime/protocol/messages/rendezvous.h"

#include <algorithm>
#include <utility>

namespace gradplan {

Rendezvous::Rendezvous(llvm::SmallVector<Hop> hops, Send send)
    : hops_(std::move(hops)), send_(std::move(send)) {
  for (const Hop& hop : hops_)
    peers_.try_emplace(hop.peer);
}

void Rendezvous::moveTo(Position position) {
  earliest_ = std::max(earliest_, position);
  update();
}

void Rendezvous::leave() {
  if (earliest_ == kEnd)
    return;
  for (auto& [rank, peer] : peers_)
    peer.waitsAt = kEnd - 1;
  moveTo(kEnd);
}

void Rendezvous::attendAll(bool on) {
  attendsAll_ = on;
  update();
}

void Rendezvous::arrive(Position position) {
  attempt_ = Attempt{position};
  moveTo(position);
}

void Rendezvous::hear(int peer, Notice notice) {
  Peer& sender = peers_[peer];
  sender.earliest = std::max(sender.earliest, notice.position);
  if (notice.kind == Notice::Kind::Arrived)
    sender.arrivedAt = notice.position;
  if (notice.kind != Notice::Kind::Passed)
    sender.waitsAt = notice.position;
  update();
}

std::optional<int> Rendezvous::awaitedPeer() const {
  return attempt_ ? std::optional(hops_[attempt_->hop].peer) : std::nullopt;
}

void Rendezvous::update() {
  for (const auto& [rank, peer] : peers_) {
    if (attendsAll_ && peer.waitsAt && *peer.waitsAt >= earliest_ &&
        (!attempt_ || attempt_->position < *peer.waitsAt)) {
      attempt_ = Attempt{*peer.waitsAt};
      earliest_ = *peer.waitsAt;
    }
  }
  if (attempt_) {
    const Position next = attempt_->position + 1;
    if (const std::optional<Outcome> outcome = takeHops(*attempt_)) {
      outcome_ = *outcome;
      earliest_ = std::max(earliest_, next);
      attempt_.reset();
    }
  }
  for (auto& [rank, peer] : peers_) {
    if (!peer.waitsAt || *peer.waitsAt >= earliest_)
      continue;
    if (peer.waitsAt != peer.toldOfArrivalAt)
      send_(rank, {Notice::Kind::Passed, earliest_});
    peer.waitsAt.reset();
  }
}

std::optional<Rendezvous::Outcome> Rendezvous::takeHops(Attempt& attempt) {
  const Position position = attempt.position;
  if (position < earliest_)
    return Outcome::Missed;
  // The first hop's peer may be blocked on this rank, so all are asked, and any can say no.
  if (attempt.hop == 0 && !attempt.hasSent) {
    for (const auto& [rank, peer] : peers_)
      send_(rank, {Notice::Kind::Waiting, position});
  }
  for (const auto& [rank, peer] : peers_) {
    if (peer.earliest > position && peer.arrivedAt != position)
      return Outcome::Missed;
  }
  for (; attempt.hop < hops_.size(); ++attempt.hop, attempt.hasSent = false) {
    const Hop& hop = hops_[attempt.hop];
    Peer& peer = peers_[hop.peer];
    if (!std::exchange(attempt.hasSent, true) && hop.sends) {
      send_(hop.peer, {Notice::Kind::Arrived, position});
      peer.toldOfArrivalAt = position;
    }
    if (hop.receives && peer.arrivedAt != position)
      return std::nullopt;
  }
  return Outcome::Met;
}

} // namespace gradplan
