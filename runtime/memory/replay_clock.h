#pragma once

#include "runtime/device/timestamp.h"

#include <llvm/ADT/STLExtras.h>

#include <mutex>

namespace gradplan {

/// Times a job's first replays, which turns the tapes' estimates into time on this device. It is
/// only for reports, and never waits for the device. Any thread may call it.
class ReplayClock {
public:
  explicit ReplayClock(c10::Device device) : device_(device) {}

  void run(Microseconds estimate, llvm::function_ref<void()> replay) {
    std::unique_lock lock(mutex_);
    const bool hasEnough = samples_.size() >= kReplaysTimed;
    lock.unlock();
    if (hasEnough) {
      replay();
      return;
    }
    Timestamp start(device_);
    replay();
    Timestamp end(device_);
    lock.lock();
    samples_.emplace_back(estimate, std::move(start), std::move(end));
  }

  /// The median of a replay's time over its estimate. Empty until the device has finished one.
  std::optional<double> scale() {
    const std::scoped_lock lock(mutex_);
    std::vector<double> ratios;
    for (const auto& [estimate, start, end] : samples_) {
      if (end.isReached())
        ratios.push_back(static_cast<double>(end.since(start)) / static_cast<double>(estimate));
    }
    llvm::sort(ratios);
    return ratios.empty() ? std::nullopt : std::optional(ratios[(ratios.size() - 1) / 2]);
  }

private:
  static constexpr size_t kReplaysTimed = 64;

  c10::Device device_;
  std::mutex mutex_;
  std::vector<std::tuple<Microseconds, Timestamp, Timestamp>> samples_;
};

} // namespace gradplan
