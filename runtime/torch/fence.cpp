#include "runtime/torch/fence.h"

#include "runtime/torch/streams.h"

#include <c10/util/env.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace gradplan {
namespace {

/// Any backend that we do not know is taken to need a fence. NCCL's name varies with torch's
/// release and settings.
bool needsFence(const TappedCollective& collective) {
  if (!collective.communicator)
    return false;
  static const bool ncclKeepsOrder = c10::utils::get_env("NCCL_LAUNCH_ORDER_IMPLICIT") == "1";
  const std::string name = collective.communicator->getBackendName();
  return name != "gloo" && !(ncclKeepsOrder && name.starts_with("nccl"));
}

} // namespace

void Fence::Running::wait() const {
  try {
    if (work)
      work->wait();
    else
      end->block(currentStream(device));
  } catch (const std::exception&) { // NOLINT(bugprone-empty-catch): its owner will be told too.
  }
}

void Fence::before(const TappedCollective& collective) const {
  if (latest_.empty() || !needsFence(collective))
    return;
  for (const auto& [key, running] : latest_) {
    const auto [communicator, isOwn] = key;
    if (communicator != collective.communicator && (isOwn || collective.isOwn))
      running.wait();
  }
}

void Fence::after(const TappedCollective& collective, const Work& work) {
  if (!needsFence(collective))
    return;
  Running running{collective.device, work, nullptr};
  if (!work) {
    running.end = std::make_shared<c10::Event>(collective.device.type());
    running.end->record(currentStream(collective.device));
  }
  latest_.insert_or_assign({collective.communicator, collective.isOwn}, std::move(running));
}

void Fence::forget(const Work& work) {
  std::erase_if(latest_, [&](const auto& entry) { return entry.second.work == work; });
}

void Fence::waitForOwn() const {
  for (const auto& [key, running] : latest_) {
    if (key.second)
      running.wait();
  }
}

} // namespace gradplan
