// An answer is its parts, each after its size, and then a mark in the place of a size.

#include "runtime/c10d/side/peer_requests.h"

#include "runtime/c10d/side/sigpipe_guard.h"
#include "runtime/protocol/messages/hops.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/record_function.h>

namespace gradplan {
namespace {

constexpr int64_t kEnd = -1;
constexpr int64_t kFailed = -2;

at::Tensor word(int64_t value) {
  return at::full({1}, value, at::dtype(at::kLong).device(at::kCPU));
}

} // namespace

PeerRequests::PeerRequests(const c10::intrusive_ptr<c10d::Backend>& backend,
                           llvm::ArrayRef<int> peers, int tag, std::chrono::milliseconds timeout,
                           Answer answer)
    : backend_(backend), answerTag_(tag + 1), timeout_(timeout), answer_(std::move(answer)),
      mailbox_(backend, peers, tag) {
  for (const int peer : peers)
    turns_.try_emplace(peer);
  mailbox_.listen([this](int peer, std::optional<Mailbox::Notice> request) {
    if (request)
      serve(peer, *request);
  });
}

void PeerRequests::send(int peer, const at::Tensor& tensor) const {
  std::vector tensors{tensor};
  if (tensor.numel() > 0)
    backend_->send(tensors, peer, answerTag_)->wait(timeout_);
}

at::Tensor PeerRequests::receive(int peer, at::Tensor tensor) const {
  std::vector tensors{tensor};
  if (tensor.numel() > 0)
    backend_->recv(tensors, peer, answerTag_)->wait(timeout_);
  return tensor;
}

PeerRequests::Parts PeerRequests::ask(int rank, int64_t question) {
  const at::DisableRecordFunctionGuard unprofiled;
  const c10::impl::ExcludeDispatchKeyGuard plain(c10::python_ks);
  const SigpipeGuard survivable;
  const int peer = nextHop(backend_->getRank(), rank, backend_->getSize());
  const std::scoped_lock turn(turns_.at(peer));
  mailbox_.send(peer, {rank, question});
  Parts parts;
  while (true) {
    const int64_t size = *receive(peer, word(kFailed)).const_data_ptr<int64_t>();
    if (size == kEnd)
      return parts;
    if (size < 0)
      throw LostContact("it has not answered");
    parts.push_back(receive(peer, at::empty({size}, at::dtype(at::kByte).device(at::kCPU))));
  }
}

// The rank that has asked reports a failure, or finds its connection closed.
void PeerRequests::serve(int peer, Mailbox::Notice request) {
  const at::DisableRecordFunctionGuard unprofiled;
  const SigpipeGuard survivable;
  const auto [rank, question] = request;
  Parts parts;
  int64_t mark = kEnd;
  try {
    parts = rank == backend_->getRank() ? answer_(question) : ask(static_cast<int>(rank), question);
  } catch (const std::exception&) {
    mark = kFailed;
  }
  try {
    for (const at::Tensor& part : parts) {
      send(peer, word(part.numel()));
      send(peer, part);
    }
    send(peer, word(mark));
  } catch (const std::exception&) { // NOLINT(bugprone-empty-catch)
  }
}

} // namespace gradplan
