#pragma once

#include "runtime/c10d/side/mailbox.h"

#include <llvm/ADT/STLFunctionalExtras.h>

#include <condition_variable>

namespace gradplan {

/// Spreads the news of a failure from peer to peer, and finds out which rank is lost.
///
/// A rank that gives up says so before it exits. That raises the alarm, which the mailbox's threads
/// pass on at once, whatever the trainer is doing. So a peer whose connection has closed without an
/// alarm has died, and one that sends none has stopped. Failing those, the lost rank is one whose
/// trainer does not give up. Whoever sees that names it, and the name is passed on in the same way.
/// Any thread may call any method.
class PeerWatch {
public:
  /// Connects to the peers in this order, and throws if it cannot.
  PeerWatch(const c10::intrusive_ptr<c10d::Backend>& backend, llvm::ArrayRef<int> ranks, int tag);

  /// Whether some rank is known to have given up, so that there is no point in waiting.
  bool hasHeardOfFailure() const;

  /// Gives up, and returns the rank that is lost, if that is known within three seconds.
  std::optional<int> findLostRank();
  /// Tells all ranks that this one is lost, unless a name is going round already.
  void name(int rank);

private:
  /// A notice is the lost rank or one of these. A rank sends each of the three at most once.
  static constexpr int64_t kAlarm = -1;
  static constexpr int64_t kGivenUp = -2;

  struct Peer {
    bool isAlarmed = false;
    bool hasGivenUp = false;
    bool isClosed = false;
  };

  void hear(int rank, std::optional<Mailbox::Notice> notice);
  /// These need the lock.
  void tell(int64_t notice);
  void raiseAlarm();
  void settleOn(int rank);
  void settleOnFirst(llvm::function_ref<bool(const Peer&)> isLost);

  mutable std::mutex mutex_;
  std::condition_variable named_;
  std::map<int, Peer> peers_;
  std::optional<int> lost_;
  bool isAlarmed_ = false;
  bool hasGivenUp_ = false;
  /// Last, so that its threads end first.
  Mailbox mailbox_;
};

} // namespace gradplan
