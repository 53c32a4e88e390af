#include "runtime/c10d/side/side_channel.h"

#include <ATen/ops/from_blob.h>
#include <llvm/ADT/SetVector.h>

namespace gradplan {
namespace {

constexpr int kAlarmTag = 0;
constexpr int kRendezvousTag = 1;
constexpr int kRequestTag = 2;
constexpr int kFirstMessageTag = 4;

std::vector<int> peersOf(llvm::ArrayRef<Hop> hops) {
  llvm::SetVector<int, std::vector<int>> peers;
  for (const Hop& hop : hops)
    peers.insert(hop.peer);
  return peers.takeVector();
}

std::vector<at::Tensor> over(Words& words) {
  return {at::from_blob(words.data(), {std::ssize(words)}, at::kLong)};
}

} // namespace

SideChannel::Shared::Shared(c10::intrusive_ptr<c10d::Backend> connected)
    : backend(std::move(connected)), hops(hopsOf(backend->getRank(), backend->getSize())),
      peers(backend, peersOf(hops), kAlarmTag),
      rendezvous(backend, hops, peersOf(hops), kRendezvousTag) {}

SideChannel::SideChannel(c10::intrusive_ptr<c10d::Backend> backend)
    : shared_(std::make_shared<Shared>(std::move(backend))),
      thread_([shared = shared_] { shared->serve(); }) {}

// A rank that has failed must be free to exit, or its launcher would not learn of it.
SideChannel::~SideChannel() {
  sayGoodbye();
  std::unique_lock lock(shared_->mutex);
  shared_->isClosing = true;
  const bool isBusy = !shared_->jobs.empty();
  lock.unlock();
  shared_->changed.notify_one();
  isBusy ? thread_.detach() : thread_.join();
}

PeerRequests& SideChannel::requests(std::chrono::milliseconds timeout,
                                    PeerRequests::Answer answer) {
  if (!shared_->requests)
    shared_->requests.emplace(shared_->backend, peersOf(shared_->hops), kRequestTag, timeout,
                              std::move(answer));
  return *shared_->requests;
}

void SideChannel::sayGoodbye() const {
  if (!peers().hasHeardOfFailure())
    rendezvous().locked(&Rendezvous::leave);
}

std::future<Words> SideChannel::merge(Words words, Combine combine) {
  std::promise<Words> promise;
  std::future<Words> result = promise.get_future();
  {
    const std::scoped_lock lock(shared_->mutex);
    shared_->jobs.push_back({std::move(words), combine, std::move(promise)});
  }
  shared_->changed.notify_one();
  return result;
}

void SideChannel::Shared::serve() {
  std::unique_lock lock(mutex);
  while (true) {
    changed.wait(lock, [&] { return isClosing || !jobs.empty(); });
    if (jobs.empty())
      return;
    Job& job = jobs.front();
    lock.unlock();
    std::exception_ptr failure;
    try {
      exchange(job);
    } catch (const std::exception& error) {
      failure = std::make_exception_ptr(LostContact(messageOf(error)));
    }
    lock.lock();
    failure ? job.result.set_exception(failure) : job.result.set_value(std::move(job.words));
    jobs.pop_front();
  }
}

void SideChannel::Shared::exchange(Job& job) const {
  // Gloo ends the process if a message is longer than the buffer that awaits it.
  const int tag = kFirstMessageTag + static_cast<int>(job.words.size() % (INT32_MAX / 2));
  Words theirs(job.words.size());
  std::vector outbox = over(job.words);
  std::vector inbox = over(theirs);
  for (const Hop& hop : hops) {
    const Work receipt = hop.receives ? backend->recv(inbox, hop.peer, tag) : nullptr;
    if (hop.sends)
      backend->send(outbox, hop.peer, tag)->wait(kForever);
    if (!receipt)
      continue;
    receipt->wait(kForever);
    std::ranges::transform(job.words, theirs, job.words.begin(), [&](int64_t a, int64_t b) {
      return job.combine == Combine::Or ? a | b : std::max(a, b);
    });
  }
}

} // namespace gradplan
