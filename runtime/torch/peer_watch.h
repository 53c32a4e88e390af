#pragma once

#include "runtime/torch/waiting.h"

#include <llvm/ADT/ArrayRef.h>
#include <llvm/ADT/STLFunctionalExtras.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <condition_variable>
#include <mutex>
#include <thread>

namespace gradplan {

/// Spreads the news of a failure from peer to peer, and finds out which rank is lost.
///
/// A rank that gives up says so before it exits. That raises the alarm, which threads of this class
/// pass on at once, whatever the trainer is doing. So a peer whose connection has closed without an
/// alarm has died, and one that sends none has stopped. Failing those, the lost rank is one whose
/// trainer does not give up. Whoever sees that names it, and the name is passed on in the same way.
/// Any thread may call any method.
class PeerWatch {
public:
  /// Other messages on the backend must use other tags.
  static constexpr int kTag = 0;

  /// Connects to the peers in this order, and throws if it cannot.
  PeerWatch(c10::intrusive_ptr<c10d::Backend> backend, llvm::ArrayRef<int> ranks);
  ~PeerWatch();
  PeerWatch(const PeerWatch&) = delete;
  PeerWatch& operator=(const PeerWatch&) = delete;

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

  struct Notice {
    at::Tensor content;
    Work work;
  };

  struct Peer {
    int rank = 0;
    /// Awaited from the start, since Gloo sends nothing until its receiver is ready.
    std::vector<Notice> inbox;
    bool isAlarmed = false;
    bool hasGivenUp = false;
    bool isClosed = false;
  };

  void listen(Peer& peer);
  /// These need the lock.
  void tell(int64_t notice);
  void raiseAlarm();
  void settleOn(int rank);
  void settleOnFirst(llvm::function_ref<bool(const Peer&)> isLost);

  c10::intrusive_ptr<c10d::Backend> backend_;
  std::vector<Peer> peers_;
  std::vector<std::thread> listeners_;

  mutable std::mutex mutex_;
  std::condition_variable named_;
  std::vector<Work> sent_;
  std::optional<int> lost_;
  bool isAlarmed_ = false;
  bool hasGivenUp_ = false;
};

} // namespace gradplan
