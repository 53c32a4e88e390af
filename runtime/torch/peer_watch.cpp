#include "runtime/torch/peer_watch.h"

#include <ATen/ops/full.h>
#include <ATen/record_function.h>
#include <llvm/ADT/STLExtras.h>

namespace gradplan {
namespace {

using namespace std::chrono_literals;

constexpr int kNoticesFromEach = 3;
/// How long peers have to raise the alarm, then to give up too, and then to pass a name round.
constexpr auto kPatience = 1s;

std::vector<at::Tensor> holding(int64_t notice) {
  return {at::full({1}, notice, at::dtype(at::kLong).device(at::kCPU))};
}

/// Gloo's thread spins forever on a message whose buffer is gone, and its destructor waits for that
/// thread. So connections must close first, which only a wait that times out can make them do.
void hangUp(c10d::Backend& backend, int peer) {
  try {
    std::vector neverSent = holding(0);
    backend.recv(neverSent, peer, PeerWatch::kTag)->wait(1ms);
  } catch (const std::exception&) { // NOLINT(bugprone-empty-catch): either way, it is closed.
  }
}

} // namespace

PeerWatch::PeerWatch(c10::intrusive_ptr<c10d::Backend> backend, llvm::ArrayRef<int> ranks)
    : backend_(std::move(backend)) {
  // A profiler would be gone when these end, and their end would write to its records.
  const at::DisableRecordFunctionGuard unprofiled;
  for (const int rank : ranks) {
    Peer& peer = peers_.emplace_back(Peer{.rank = rank});
    for (int i = 0; i < kNoticesFromEach; ++i) {
      std::vector content = holding(kAlarm);
      peer.inbox.push_back({content.front(), backend_->recv(content, rank, kTag)});
    }
  }
  // Gloo cannot say whether a message has come, except to a thread that waits for it.
  for (Peer& peer : peers_)
    listeners_.emplace_back([this, &peer] { listen(peer); });
}

PeerWatch::~PeerWatch() {
  for (const Peer& peer : peers_) {
    hangUp(*backend_, peer.rank);
    for (const Notice& notice : peer.inbox)
      notice.work->abort();
  }
  llvm::for_each(listeners_, std::mem_fn(&std::thread::join));
}

void PeerWatch::listen(Peer& peer) {
  try {
    for (const Notice& notice : peer.inbox) {
      if (!notice.work->wait(kForever))
        return;
      const std::scoped_lock lock(mutex_);
      const int64_t content = *notice.content.const_data_ptr<int64_t>();
      peer.isAlarmed = true;
      peer.hasGivenUp |= content == kGivenUp;
      if (content >= 0)
        settleOn(static_cast<int>(content));
      raiseAlarm();
    }
  } catch (const std::exception&) {
    // No failure in itself: the peer may have finished its last round.
    const std::scoped_lock lock(mutex_);
    peer.isClosed = true;
    if (isAlarmed_)
      raiseAlarm();
  }
}

void PeerWatch::tell(int64_t notice) {
  std::vector content = holding(notice);
  for (Peer& peer : peers_) {
    try {
      sent_.push_back(backend_->send(content, peer.rank, kTag));
    } catch (const std::exception&) { // NOLINT(bugprone-empty-catch): its listener notes that.
    }
  }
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
  if (const auto peer = llvm::find_if(peers_, isLost); peer != peers_.end())
    settleOn(peer->rank);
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
