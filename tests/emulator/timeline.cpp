#include "tests/emulator/timeline.h"

#include <algorithm>

namespace emulator {
namespace {

constexpr double kPollSeconds = 1e-6;

std::string describe(const Kernel& kernel) {
  return kernel.name + " on stream " + std::to_string(kernel.stream.id);
}

} // namespace

void Clock::join(const Clock& other) {
  for (const auto& [stream, tick] : other.ticks)
    ticks[stream] = std::max(ticks[stream], tick);
  seconds = std::max(seconds, other.seconds);
}

bool Clock::follows(const Kernel& kernel) const {
  const auto found = ticks.find(kernel.stream);
  return (found == ticks.end() ? 0 : found->second) >= kernel.tick;
}

// What a stream does next follows all that the host has waited for.
Clock& Timeline::clockOf(StreamKey stream) {
  Clock& clock = streams_[stream];
  clock.join(host_);
  return clock;
}

Kernel Timeline::launch(const std::string& name, StreamKey stream) {
  const std::scoped_lock lock(mutex_);
  host_.seconds += speeds_.launchSeconds;
  const uint64_t tick = ++clockOf(stream).ticks[stream];
  for (const Kernel& use : std::exchange(usesOfFreedMemory_[stream], {}))
    requireOrder("reuse after free", use, {"the next kernel", stream, tick});
  return {name, stream, tick};
}

void Timeline::finish(const Kernel& kernel, size_t bytes, double flops) {
  const std::scoped_lock lock(mutex_);
  clockOf(kernel.stream).seconds += std::max(
      flops / speeds_.flopsPerSecond, static_cast<double>(bytes) / speeds_.memoryBytesPerSecond);
}

void Timeline::finishCollective(const Kernel& kernel, double bytes,
                                std::shared_ptr<Transfer> transfer) {
  decltype(running_) earlier; // Outlives the lock.
  const std::scoped_lock lock(mutex_);
  clockOf(kernel.stream).seconds += speeds_.latencySeconds + (bytes / speeds_.linkBytesPerSecond);
  // NCCL can deadlock when ranks start two communicators' kernels in different orders.
  for (const auto& [stream, last] : lastCollectives_)
    requireOrder("communicators overlap", last, kernel);
  lastCollectives_[kernel.stream] = kernel;
  earlier = running_;
  std::erase_if(running_, [](const auto& entry) { return entry.second->isDone(); });
  running_.emplace_back(kernel, std::move(transfer));
}

void Timeline::sleep(StreamKey stream, double seconds) {
  const std::scoped_lock lock(mutex_);
  finish(launch("sleep", stream), 0, 0);
  clockOf(stream).seconds += seconds;
}

Clock Timeline::record(StreamKey stream) {
  const std::scoped_lock lock(mutex_);
  return clockOf(stream);
}

Clock Timeline::recordDevice(int device) {
  const std::scoped_lock lock(mutex_);
  Clock all;
  for (const auto& [stream, clock] : streams_) {
    if (stream.device == device)
      all.join(clock);
  }
  return all;
}

void Timeline::streamWaits(StreamKey stream, const Clock& event) {
  const std::scoped_lock lock(mutex_);
  clockOf(stream).join(event);
}

void Timeline::hostWaits(const std::string& reason, const Clock& event) {
  Transfers awaited;
  {
    const std::scoped_lock lock(mutex_);
    if (!ignoresSyncs_) {
      ++syncs_[reason];
      host_.join(event);
    }
    for (const auto& [kernel, transfer] : running_) {
      if (event.follows(kernel) && !transfer->isDone())
        awaited.push_back(transfer);
    }
  }
  for (const auto& transfer : awaited)
    transfer->wait();
}

bool Timeline::poll(const Clock& event) {
  const std::scoped_lock lock(mutex_);
  host_.seconds += kPollSeconds;
  const bool isReached = event.seconds <= host_.seconds;
  if (isReached && !ignoresSyncs_)
    host_.join(event);
  return isReached;
}

void Timeline::requireOrder(const std::string& kind, const Kernel& first, const Kernel& second) {
  const std::scoped_lock lock(mutex_);
  if (!clockOf(second.stream).follows(first))
    ++findings_[kind + ": " + describe(second) + " does not follow " + describe(first)];
}

void Timeline::requireBeforeReuse(StreamKey stream, const Kernel& use) {
  const std::scoped_lock lock(mutex_);
  usesOfFreedMemory_[stream].push_back(use);
}

bool Timeline::followsAllCollectives(StreamKey stream) {
  const std::scoped_lock lock(mutex_);
  const Clock& clock = clockOf(stream);
  return std::ranges::all_of(lastCollectives_,
                             [&](const auto& entry) { return clock.follows(entry.second); });
}

Counts Timeline::takeFindings() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(findings_, {});
}

Counts Timeline::takeSyncs() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(syncs_, {});
}

bool Timeline::ignoreSyncs(bool ignore) {
  const std::scoped_lock lock(mutex_);
  return std::exchange(ignoresSyncs_, ignore);
}

double Timeline::hostSeconds() {
  const std::scoped_lock lock(mutex_);
  return host_.seconds;
}

void Timeline::setSpeeds(const Speeds& speeds) {
  const std::scoped_lock lock(mutex_);
  speeds_ = speeds;
}

Timeline& timeline() {
  static auto* const instance =
      new Timeline; // Never destroyed: autograd's threads outlive statics.
  return *instance;
}

} // namespace emulator
