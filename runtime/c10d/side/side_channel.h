#pragma once

#include "runtime/c10d/group_message.h"
#include "runtime/c10d/side/peer_rendezvous.h"
#include "runtime/c10d/side/peer_requests.h"
#include "runtime/c10d/side/peer_watch.h"

#include <deque>

namespace gradplan {

/// Merges small messages among the hosts, without the device or the trainer's process group.
///
/// c10d's own collectives are rings over a full mesh. These go by `hopsOf`, over a backend that
/// connects only the pairs that talk. A thread of its own runs them in order, so that the caller
/// need not wait. Neither it nor any lock here needs the GIL.
class SideChannel {
public:
  /// Connects to this rank's peers, and throws if it cannot.
  explicit SideChannel(c10::intrusive_ptr<c10d::Backend> backend);
  /// Never waits for another rank. Messages under way are still delivered.
  ~SideChannel();
  SideChannel(const SideChannel&) = delete;
  SideChannel& operator=(const SideChannel&) = delete;

  /// Messages pair up only with those of the same length.
  /// The result may never come, so wait for it with a limit. A lost peer gives a LostContact.
  std::future<Words> merge(Words words, Combine combine);

  /// Tells the peers that this rank has finished, unless it leaves because of a failure.
  void sayGoodbye() const;

  /// The first call starts to answer, with threads that other jobs do without.
  PeerRequests& requests(std::chrono::milliseconds timeout, PeerRequests::Answer answer);

  PeerWatch& peers() const { return shared_->peers; }
  PeerRendezvous& rendezvous() const { return shared_->rendezvous; }

private:
  struct Job {
    Words words;
    Combine combine;
    std::promise<Words> result;
  };

  /// The thread can outlive the channel.
  struct Shared {
    explicit Shared(c10::intrusive_ptr<c10d::Backend> connected);
    void serve();
    void exchange(Job& job) const;

    c10::intrusive_ptr<c10d::Backend> backend;
    llvm::SmallVector<Hop> hops;
    PeerWatch peers;
    PeerRendezvous rendezvous;
    std::optional<PeerRequests> requests;

    std::mutex mutex;
    std::condition_variable changed;
    /// The first is the one under way.
    std::deque<Job> jobs;
    bool isClosing = false;
  };

  std::shared_ptr<Shared> shared_;
  std::thread thread_;
};

/// The public header declares this too, and documents it.
using SideBackendFactory = std::function<c10::intrusive_ptr<c10d::Backend>(
    const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
    std::chrono::milliseconds timeout, const std::string& interface)>;

/// A collective. Tries the host's network interfaces in turn, and returns null on all ranks unless
/// all have connected. `store` is for this call alone, and `group` reduces tensors on `device`.
std::unique_ptr<SideChannel> connectSideChannel(const Group& group, c10::Device device,
                                                const c10::intrusive_ptr<c10d::Store>& store,
                                                const SideBackendFactory& makeBackend);

} // namespace gradplan
