#include "runtime/c10d/fence.h"

#include "runtime/device/streams.h"

#include <c10/core/StreamGuard.h>
#include <c10/util/env.h>

namespace gradplan {
namespace {

/// Any backend that we do not know is taken to need a fence. NCCL's name varies with torch's
/// release and settings.
bool needsFence(const TappedCollective& collective) {
  if (!collective.communicator)
    return false;
  static const bool ncclKeepsOrder = c10::utils::get_env("NCCL_LAUNCH_ORDER_IMPLICIT") == "1";
  const std::string name = nameOf(*collective.communicator);
  return name != "gloo" && !(ncclKeepsOrder && name.starts_with("nccl"));
}

} // namespace

void Fence::Running::wait() const {
  try {
    if (!work) {
      end->block(currentStream(stream.device()));
      return;
    }
    // A wait lets go of the work's tensors, and the stream that made them may reuse them at once.
    if (!isOwn && stream != currentStream(stream.device())) {
      const c10::StreamGuard issuing(stream);
      work->wait();
    }
    work->wait();
    if (isOwn)
      waitEvenIfCoalesced(*communicator, work);
  } catch (const std::exception&) { // NOLINT(bugprone-empty-catch): its owner will be told too.
  }
}

void Fence::before(const TappedCollective& collective) const {
  if (latest_.empty() || !needsFence(collective))
    return;
  for (const auto& [key, running] : latest_) {
    if (key.first != collective.communicator && (running.isOwn || collective.isOwn))
      running.wait();
  }
}

void Fence::after(const TappedCollective& collective, const Work& work) {
  if (!needsFence(collective))
    return;
  Running running{currentStream(collective.device), collective.communicator, collective.isOwn, work,
                  nullptr};
  if (!work) {
    running.end = std::make_shared<c10::Event>(collective.device.type());
    running.end->record(running.stream);
  }
  latest_.insert_or_assign({collective.communicator, collective.isOwn}, std::move(running));
}

void Fence::forget(const Work& work) {
  std::erase_if(latest_, [&](const auto& entry) { return entry.second.work == work; });
}

void Fence::waitForOwn() const {
  for (const auto& [key, running] : latest_) {
    if (running.isOwn)
      running.wait();
  }
}

} // namespace gradplan
