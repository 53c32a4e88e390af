#pragma once

#include "runtime/c10d/torch_host.h"

#include <llvm/ADT/ArrayRef.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <array>
#include <deque>
#include <map>
#include <mutex>
#include <thread>

namespace gradplan {

/// Short notices to and from a rank's peers, which arrive whatever the trainer is doing.
///
/// Destroying one closes the backend's connections to those peers. Any thread may send.
class Mailbox {
public:
  using Notice = std::array<int64_t, 2>;
  /// Called on a thread for each peer, in order. The last call, with no notice, says that the
  /// connection has closed.
  using Listener = std::function<void(int peer, std::optional<Notice> notice)>;

  /// Connects to the peers in this order, and throws if it cannot. Other messages on the backend
  /// must use other tags.
  Mailbox(c10::intrusive_ptr<c10d::Backend> backend, llvm::ArrayRef<int> peers, int tag);
  ~Mailbox();
  Mailbox(const Mailbox&) = delete;
  Mailbox& operator=(const Mailbox&) = delete;

  /// Call once.
  void listen(Listener listener);
  /// Does nothing if the connection has closed.
  void send(int peer, Notice notice);

private:
  struct Receipt {
    at::Tensor content;
    Work work;
  };

  struct Peer {
    /// Awaited ahead of time, since Gloo sends nothing until its receiver is ready.
    std::deque<Receipt> inbox;
    /// A send's buffer must outlast it.
    std::deque<Work> sent;
  };

  void expect(int rank, Peer& peer);
  std::optional<Notice> receive(int rank, Peer& peer);

  c10::intrusive_ptr<c10d::Backend> backend_;
  int tag_;
  Listener listener_;
  std::vector<std::thread> threads_;
  std::mutex mutex_;
  std::map<int, Peer> peers_;
};

} // namespace gradplan
