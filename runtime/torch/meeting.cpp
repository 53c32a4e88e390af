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
/// Collectives are counted afresh from each end of a round, so a miscount does not last.
constexpr int kCollectiveBits = 28;
constexpr const char* kMet = "met";
constexpr const char* kMissed = "missed";

std::string arrivalsKey(Position position) {
  return compose("meeting/{0}/arrivals", position);
}

std::string outcomeKey(Position position) {
  return compose("meeting/{0}/outcome", position);
}

std::string positionKey(int rank) {
  return compose("position/{0}", rank);
}

std::string advice(const Channel& channel) {
  return compose("rank {0} ran a backward pass that no forward of the wrapper feeds (a call to the "
                 "inner module, or a second backward of one graph), and not every rank has done "
                 "the same. If it is meant to be local, run it under no_sync(), or pass "
                 "sync_unwrapped=False to skip all such passes as DDP does.",
                 channel.rank());
}

/// `isDecided` waits for up to the given time. Returns false at the group's timeout.
bool awaitOthers(const Channel& channel,
                 llvm::function_ref<bool(std::chrono::microseconds)> isDecided) {
  const auto start = std::chrono::steady_clock::now();
  bool warned = false;
  for (auto pause = kFirstPause; !isDecided(pause);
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

} // namespace

void Meetings::moveTo(Position position) {
  position_ = position;
  if (attendsAll_)
    return;
  if (SideChannel* side = channel_.side())
    side->rendezvous().moveTo(position);
  else if (c10d::Store* store = channel_.store())
    store->set(positionKey(channel_.rank()), std::to_string(position));
}

void Meetings::passCollective() {
  moveTo(position_ + 1);
}

void Meetings::beginRound(uint64_t round) {
  moveTo(static_cast<Position>(((2 * round) - 1) << kCollectiveBits));
}

// The round's collectives have shown that all ranks have left its meeting.
void Meetings::endRound(uint64_t round) {
  moveTo(static_cast<Position>((2 * round) << kCollectiveBits));
  if (const auto met = std::exchange(metInStore_, std::nullopt); met && channel_.rank() == 0) {
    channel_.store()->deleteKey(arrivalsKey(*met));
    channel_.store()->deleteKey(outcomeKey(*met));
  }
}

void Meetings::attendAll(bool on) {
  attendsAll_ = on;
  if (SideChannel* side = channel_.side())
    side->rendezvous().attendAll(on);
  moveTo(position_);
}

void Meetings::leave() {
  if (SideChannel* side = channel_.side())
    side->sayGoodbye();
}

std::optional<bool> Meetings::meetOnSideChannel(PeerRendezvous& rendezvous) {
  rendezvous.arrive(position_);
  std::optional<Rendezvous::Outcome> outcome;
  awaitOthers(channel_, [&](auto pause) {
    outcome = rendezvous.awaitOutcome(pause);
    return outcome.has_value();
  });
  return outcome ? std::optional(outcome == Rendezvous::Outcome::Met) : std::nullopt;
}

// Each rank that waits watches the next one, so some rank sees any that has gone past.
std::optional<bool> Meetings::meetInStore(c10d::Store& store) {
  const std::string next = positionKey((channel_.rank() + 1) % channel_.size());
  // Polls, because `Store::wait` logs an error of its own each time that it gives up.
  const auto isDecided = [&](std::chrono::microseconds pause) {
    std::this_thread::sleep_for(pause);
    return store.check({outcomeKey(position_)}) ||
           (store.check({next}) && std::stoll(store.get_to_str(next)) > position_);
  };
  const bool isLast = store.add(arrivalsKey(position_), 1) == channel_.size();
  const bool isInTime = isLast || awaitOthers(channel_, isDecided);
  // The first outcome to be written binds all, even if a rank comes just as another gives up.
  if (store.compareSet(outcomeKey(position_), "", isLast ? kMet : kMissed) != kMet)
    return isInTime ? std::optional(false) : std::nullopt;
  metInStore_ = position_;
  return true;
}

bool Meetings::meet() {
  // A lone rank has no store either. With nowhere to meet, the round's own collectives wait.
  c10d::Store* store = channel_.store();
  if (!store)
    return true;
  try {
    SideChannel* side = channel_.side();
    if (const auto haveMet = side ? meetOnSideChannel(side->rendezvous()) : meetInStore(*store))
      return *haveMet;
  } catch (LostContact& error) {
    error.advice = "\nIf it has only finished: " + advice(channel_);
    throw;
  }
  throw std::runtime_error("timed out: " + advice(channel_));
}

} // namespace gradplan
