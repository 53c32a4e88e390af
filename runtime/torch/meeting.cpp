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

std::string arrivalsKey(uint64_t round) {
  return compose("meeting/{0}/arrivals", round);
}

std::string outcomeKey(uint64_t round) {
  return compose("meeting/{0}/outcome", round);
}

std::string advice(const Channel& channel) {
  return compose("rank {0} ran a backward pass that no forward of the wrapper feeds (a call to the "
                 "inner module, or a second backward of one graph), and not every rank has done "
                 "the same. If it is meant to be local, run it under no_sync(), or pass "
                 "sync_unwrapped=False to skip all such passes as DDP does.",
                 channel.rank());
}

/// `haveMet` waits for up to the given time. Returns false at the group's timeout.
bool awaitOthers(const Channel& channel,
                 llvm::function_ref<bool(std::chrono::microseconds)> haveMet) {
  const auto start = std::chrono::steady_clock::now();
  bool warned = false;
  for (auto pause = kFirstPause; !haveMet(pause);
       pause = std::min(pause + (pause / 2), kLongestPause)) {
    const auto waited = std::chrono::steady_clock::now() - start;
    if (waited >= channel.timeout())
      return false;
    // Straight to stderr: torch would hold a warning back until backward returns.
    if (waited >= kWarnAfter && !std::exchange(warned, true))
      std::cerr << "gradplan: warning: still waiting after 30 s: " + advice(channel) + "\n";
    if (pause == kLongestPause)
      channel.checkWhileWaiting();
  }
  return true;
}

bool meetOnSideChannel(const Channel& channel) {
  std::future<Words> met = channel.side()->merge({0}, Combine::Or, SideChannel::Kind::Meeting);
  const auto isReady = [&](auto pause) { return met.wait_for(pause) == std::future_status::ready; };
  return awaitOthers(channel, isReady) && !met.get().empty();
}

bool meetInStore(const Channel& channel, uint64_t round) {
  c10d::Store& store = *channel.store();
  const bool isLast = store.add(arrivalsKey(round), 1) == channel.size();
  // Polls, because `Store::wait` logs an error of its own each time that it gives up.
  if (!isLast)
    awaitOthers(channel, [&](auto pause) {
      std::this_thread::sleep_for(pause);
      return store.check({outcomeKey(round)});
    });
  // The first outcome to be written binds all, even if a rank comes just as another gives up.
  return store.compareSet(outcomeKey(round), "", isLast ? kMet : kMissed) == kMet;
}

} // namespace

void meetOtherRanks(const Channel& channel, uint64_t round) {
  // A lone rank has no store either. With nowhere to meet, the round's own collectives wait.
  if (!channel.store())
    return;
  try {
    if (!(channel.side() ? meetOnSideChannel(channel) : meetInStore(channel, round)))
      throw std::runtime_error("timed out: " + advice(channel));
  } catch (LostContact& error) {
    error.advice = "\nIf it has only finished: " + advice(channel);
    throw;
  }
}

void clearMeeting(const Channel& channel, uint64_t round) {
  if (channel.rank() != 0 || !channel.store() || channel.side())
    return;
  channel.store()->deleteKey(arrivalsKey(round));
  channel.store()->deleteKey(outcomeKey(round));
}

} // namespace gradplan
