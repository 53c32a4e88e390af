#include "runtime/c10d/side/mailbox.h"

#include "runtime/c10d/side/sigpipe_guard.h"

#include <ATen/ops/tensor.h>
#include <ATen/record_function.h>
#include <llvm/ADT/STLExtras.h>

namespace gradplan {
namespace {

constexpr size_t kExpected = 4;
/// Far more than a peer can have left unread, so the oldest has gone long ago.
constexpr size_t kKeptSends = 64;

std::vector<at::Tensor> holding(Mailbox::Notice notice) {
  return {at::tensor(at::IntArrayRef(notice), at::dtype(at::kLong).device(at::kCPU))};
}

/// A closed connection is for the peer's listener to report.
void unlessClosed(llvm::function_ref<void()> step) {
  // A profiler would be gone when these end, and their end would write to its records.
  const at::DisableRecordFunctionGuard unprofiled;
  // The caller may be inside a mode of the trainer's, and holds a lock that must not need the GIL.
  const c10::impl::ExcludeDispatchKeyGuard plain(c10::python_ks);
  const SigpipeGuard survivable;
  try {
    step();
  } catch (const std::exception&) { // NOLINT(bugprone-empty-catch)
  }
}

} // namespace

Mailbox::Mailbox(c10::intrusive_ptr<c10d::Backend> backend, llvm::ArrayRef<int> peers, int tag)
    : backend_(std::move(backend)), tag_(tag) {
  const at::DisableRecordFunctionGuard unprofiled;
  for (const int rank : peers) {
    for (size_t i = 0; i < kExpected; ++i)
      expect(rank, peers_[rank]);
  }
}

// Gloo's thread spins forever on a message whose buffer is gone, and its destructor waits for that
// thread. So connections must close first, which only a wait that times out can make them do.
Mailbox::~Mailbox() {
  std::unique_lock lock(mutex_);
  for (const auto& entry : peers_) {
    unlessClosed([&] {
      std::vector neverSent = holding({});
      backend_->recv(neverSent, entry.first, INT32_MAX)->wait(std::chrono::milliseconds(1));
    });
    for (const Receipt& receipt : entry.second.inbox)
      receipt.work->abort();
  }
  lock.unlock();
  llvm::for_each(threads_, std::mem_fn(&std::thread::join));
}

// Gloo cannot say whether a message has come, except to a thread that waits for it.
void Mailbox::listen(Listener listener) {
  listener_ = std::move(listener);
  for (auto& entry : peers_) {
    threads_.emplace_back([this, &entry] {
      while (const std::optional<Notice> notice = receive(entry.first, entry.second))
        listener_(entry.first, notice);
      listener_(entry.first, std::nullopt);
    });
  }
}

void Mailbox::expect(int rank, Peer& peer) {
  std::vector content = holding({});
  peer.inbox.push_back({content.front(), backend_->recv(content, rank, tag_)});
}

// Only this thread changes the inbox, so it can read it without the lock.
std::optional<Mailbox::Notice> Mailbox::receive(int rank, Peer& peer) {
  bool hasCome = false;
  unlessClosed([&] { hasCome = !peer.inbox.empty() && peer.inbox.front().work->wait(kForever); });
  if (!hasCome)
    return std::nullopt;
  const std::scoped_lock lock(mutex_);
  const auto* words = peer.inbox.front().content.const_data_ptr<int64_t>();
  const Notice notice{words[0], words[1]};
  peer.inbox.pop_front();
  unlessClosed([&] { expect(rank, peer); });
  return notice;
}

void Mailbox::send(int peer, Notice notice) {
  const std::scoped_lock lock(mutex_);
  std::deque<Work>& sent = peers_.at(peer).sent;
  unlessClosed([&] {
    std::vector content = holding(notice);
    sent.push_back(backend_->send(content, peer, tag_));
  });
  if (sent.size() > kKeptSends)
    sent.pop_front();
}

} // namespace gradplan
