// The part of a channel that waits for ranks which may not come.

#include "planner/ir/error.h"
#include "runtime/c10d/channel.h"

#include <iostream>

namespace gradplan {
namespace {

constexpr std::chrono::seconds kWarnAfter(30);
constexpr std::chrono::microseconds kFirstPause(50);
constexpr std::chrono::microseconds kLongestPause(20'000);

const char* whyItWaits(Meeting meeting) {
  switch (meeting) {
  case Meeting::LateParameters:
    return "runs a forward with a trainable parameter that came after wrapping, and not every rank "
           "has done the same. If the parameter is this rank's alone, freeze it or have it "
           "ignored.";
  case Meeting::UnwrappedPass:
    return "ran a backward pass that no forward of the wrapper feeds (a call to the inner module, "
           "or a second backward of one graph), and not every rank has done the same. If it is "
           "meant to be local, run it under no_sync(), or pass sync_unwrapped=False to skip all "
           "such passes as DDP does.";
  case Meeting::OptimizerStep:
    return "steps an optimizer whose state is to be sharded, and not every rank has done the same. "
           "To keep the state whole, pass shard_optimizer=False.";
  case Meeting::Exit:
    return "has finished, and stays while others may read its optimizer state.";
  }
  llvm_unreachable("unknown meeting");
}

std::string adviceAt(Position position, int rank) {
  return compose("rank {0} {1}", rank, whyItWaits(meetingAt(position)));
}

} // namespace

void Channel::moveTo(Position position) {
  if (side_)
    side_->rendezvous().locked(&Rendezvous::moveTo, position);
  else if (inStore_)
    inStore_->moveTo(position);
}

void Channel::attendAll(bool on) {
  if (side_)
    side_->rendezvous().locked(&Rendezvous::attendAll, on);
}

std::optional<Rendezvous::Outcome> Channel::attend(auto& rendezvous, Position position) const {
  rendezvous.arrive(position);
  const auto start = std::chrono::steady_clock::now();
  bool warned = false;
  for (auto pause = kFirstPause;; pause = std::min(pause + (pause / 2), kLongestPause)) {
    if (const auto outcome = rendezvous.awaitOutcome(pause))
      return outcome;
    const auto waited = std::chrono::steady_clock::now() - start;
    if (waited >= timeout())
      return std::nullopt;
    // Straight to stderr: torch would hold a warning back until backward returns.
    if (waited >= kWarnAfter && !std::exchange(warned, true))
      std::cerr << "gradplan: warning: still waiting after 30 s: " + adviceAt(position, rank()) +
                       "\n";
    if (pause == kLongestPause)
      checkWhileWaiting();
  }
}

bool Channel::meet(Position position) {
  // With nowhere to meet, the round's own collectives wait.
  if (!side_ && !inStore_)
    return true;
  try {
    if (const auto outcome =
            inStore_ ? attend(*inStore_, position) : attend(side_->rendezvous(), position))
      return outcome == Rendezvous::Outcome::Met;
  } catch (LostContact& error) {
    error.advice = "\nIf it has only finished: " + adviceAt(position, rank());
    throw;
  }
  if (inStore_ && inStore_->decide() == Rendezvous::Outcome::Met)
    return true;
  throw std::runtime_error("timed out: " + adviceAt(position, rank()));
}

std::optional<int> Channel::findLostRank() {
  const std::optional<int> lost = side_ ? side_->peers().findLostRank() : std::nullopt;
  return lost == rank() ? std::nullopt : lost;
}

void Channel::giveUp() {
  if (side_)
    side_->peers().name(rank());
}

} // namespace gradplan
