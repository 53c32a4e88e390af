#include "runtime/protocol/planning/replanner.h"

#include "runtime/protocol/messages/status.h"

namespace gradplan {
namespace {

constexpr uint32_t kLongestPatience = 4096;

} // namespace

bool Replanner::observe(llvm::ArrayRef<uint8_t> facts, bool fellShort) {
  round_ += 1;
  bool leftPlan = fellShort;
  for (size_t id = 0; id < facts.size(); ++id) {
    leftPlan |= (facts[id] & kOffPlan) != 0;
    if (needsMean(facts[id]))
      lastSeen_[id] = round_;
  }
  departures_ = std::min(departures_ + (leftPlan ? 1 : 0), kLongestPatience);
  calm_ = leftPlan ? 0 : std::min(calm_ + 1, kRoundsToForgive);
  if (calm_ == kRoundsToForgive) {
    departures_ = 0;
    patience_ = kFirstPatience;
  }
  return leftPlan;
}

// A job that never settles must not pay for tracing again and again.
void Replanner::notePlanned(bool isFirst) {
  departures_ = 0;
  patience_ = isFirst ? kFirstPatience : std::min(4 * patience_, kLongestPatience);
}

std::optional<Findings> Replanner::stillNeeded(const Findings& old) const {
  const auto isRecent = [&](const auto& entry) {
    return round_ - lastSeen_[entry.parameter] < kRecentRounds;
  };
  Findings kept{
      .parameters = old.parameters, .duration = old.duration, .collectives = old.collectives};
  llvm::copy_if(old.completions, std::back_inserter(kept.completions), isRecent);
  llvm::copy_if(old.tables, std::back_inserter(kept.tables), isRecent);
  const bool isMissed = llvm::any_of(kept.completions, [&](const Completion& completion) {
    return lastSeen_[completion.parameter] != round_;
  });
  return isMissed ? std::optional(std::move(kept)) : std::nullopt;
}

} // namespace gradplan
