#pragma once

#include "runtime/c10d/side/mailbox.h"

namespace gradplan {

/// Lets any rank ask any other for data, whatever that one's trainer is doing. Requests and their
/// answers are handed from peer to peer, so they need no further connection.
///
/// Any thread may ask. The mailbox's threads answer, and hold no lock of ours while they do.
class PeerRequests {
public:
  /// Flat tensors of bytes, on the CPU.
  using Parts = std::vector<at::Tensor>;
  using Answer = std::function<Parts(int64_t question)>;

  /// It uses `tag` and the one after it.
  PeerRequests(const c10::intrusive_ptr<c10d::Backend>& backend, llvm::ArrayRef<int> peers, int tag,
               std::chrono::milliseconds timeout, Answer answer);

  /// Throws unless the whole answer has come.
  Parts ask(int rank, int64_t question);

private:
  void serve(int peer, Mailbox::Notice request);
  void send(int peer, const at::Tensor& tensor) const;
  at::Tensor receive(int peer, at::Tensor tensor) const;

  c10::intrusive_ptr<c10d::Backend> backend_;
  int answerTag_;
  std::chrono::milliseconds timeout_;
  Answer answer_;
  /// One request at a time goes to each peer.
  std::map<int, std::mutex> turns_;
  /// Last, so that its threads end first.
  Mailbox mailbox_;
};

} // namespace gradplan
