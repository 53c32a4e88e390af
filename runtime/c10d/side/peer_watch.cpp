#include "runtime/c10d/side/peer_watch.h"

namespace gradplan {
namespace {

using namespace std::chrono_literals;

/// How long peers have to raise the alarm, then to give up too, and then to pass a name round.
constexpr auto kPatience = 1s;

} // namespace

PeerWatch::PeerWatch(const c10::intrusive_ptr<c10d::Backend>& backend, llvm::ArrayRef<int> ranks,
                     int tag)
    : mailbox_(backend, ranks, tag) {
  for (const int rank : ranks)
    peers_.try_emplace(rank);
  mailbox_.listen(std::bind_front(&PeerWatch::hear, this));
}

void PeerWatch::hear(int rank, std::optional<Mailbox::Notice> notice) {
  const std::scoped_lock lock(mutex_);
  Peer& peer = peers_.at(rank);
  if (!notice) {
    // No failure in itself: the peer may have finished its last round.
    peer.isClosed = true;
    if (isAlarmed_)
      raiseAlarm();
    return;
  }
  const int64_t content = notice->front();
  peer.isAlarmed = true;
  peer.hasGivenUp |= content == kGivenUp;
  if (content >= 0)
    settleOn(static_cast<int>(content));
  raiseAlarm();
}

void PeerWatch::tell(int64_t notice) {
  for (const auto& [rank, peer] : peers_)
    mailbox_.send(rank, {notice, 0});
}

void PeerWatch::raiseAlarm() {
  if (!std::exchange(isAlarmed_, true))
    tell(kAlarm);
  settleOnFirst([](const Peer& peer) { return peer.isClosed && !peer.isAlarmed; });
}

void PeerWatch::settleOn(int rank) {
  if (lost_)
    return;
  lost_ = rank;
  tell(rank);
  named_.notify_all();
}

void PeerWatch::settleOnFirst(llvm::function_ref<bool(const Peer&)> isLost) {
  for (const auto& [rank, peer] : peers_) {
    if (isLost(peer))
      settleOn(rank);
  }
}

void PeerWatch::name(int rank) {
  const std::scoped_lock lock(mutex_);
  settleOn(rank);
}

bool PeerWatch::hasHeardOfFailure() const {
  const std::scoped_lock lock(mutex_);
  return lost_ || isAlarmed_;
}

std::optional<int> PeerWatch::findLostRank() {
  std::unique_lock lock(mutex_);
  if (!std::exchange(hasGivenUp_, true))
    tell(kGivenUp);
  raiseAlarm();
  const auto awaitName = [&] {
    named_.wait_for(lock, kPatience, [&] { return lost_.has_value(); });
  };
  awaitName();
  settleOnFirst([](const Peer& peer) { return !peer.isAlarmed; });
  awaitName();
  settleOnFirst([](const Peer& peer) { return !peer.hasGivenUp; });
  awaitName();
  return lost_;
}

} // namespace gradplan
