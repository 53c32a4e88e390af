#include "runtime/torch/meeting.h"

#include "planner/ir/error.h"

#include <iostream>
#include <thread>

namespace gradplan {
namespace {

using namespace std::chrono_literals;

constexpr auto kWarnAfter = 30s;
constexpr auto kFirstPause = 50us;
constexpr auto kLongestPause = 20'000us;
constexpr const char* kMet = "met";
constexpr const char* kMissed = "missed";

std::string arrivalsKey(const std::string& occasion) {
  return "meeting/" + occasion + "/arrivals";
}

std::string outcomeKey(const std::string& occasion) {
  return "meeting/" + occasion + "/outcome";
}

std::string advice(const Channel& channel) {
  return compose("rank {0} ran a backward pass that no forward of the wrapper feeds (a call to the "
                 "inner module, or a second backward of one graph), and not every rank has done "
                 "the same. If it is meant to be local, run it under no_sync(), or pass "
                 "sync_unwrapped=False to skip all such passes as DDP does.",
                 channel.rank());
}

/// Polls, because `Store::wait` logs an error of its own each time that it gives up.
void awaitKey(const Channel& channel, const std::string& key) {
  const auto start = std::chrono::steady_clock::now();
  bool warned = false;
  for (auto pause = kFirstPause; !channel.store().check({key});
       pause = std::min(pause + (pause / 2), kLongestPause)) {
    const auto waited = std::chrono::steady_clock::now() - start;
    if (waited >= channel.timeout())
      return;
    // Straight to stderr: torch would hold a warning back until backward returns.
    if (waited >= kWarnAfter && !std::exchange(warned, true))
      std::cerr << "gradplan: warning: still waiting after 30 s: " + advice(channel) + "\n";
    if (pause == kLongestPause)
      checkForInterrupt();
    std::this_thread::sleep_for(pause);
  }
}

} // namespace

void meetOtherRanks(const Channel& channel, const std::string& occasion) {
  const bool isLast = channel.store().add(arrivalsKey(occasion), 1) == channel.size();
  if (!isLast)
    awaitKey(channel, outcomeKey(occasion));
  // The first outcome to be written binds all, even if a rank comes just as another gives up.
  if (channel.store().compareSet(outcomeKey(occasion), "", isLast ? kMet : kMissed) != kMet)
    throw std::runtime_error("timed out: " + advice(channel));
}

void clearMeeting(const Channel& channel, const std::string& occasion) {
  if (channel.rank() != 0)
    return;
  channel.store().deleteKey(arrivalsKey(occasion));
  channel.store().deleteKey(outcomeKey(occasion));
}

} // namespace gradplan
