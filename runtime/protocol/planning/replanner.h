#pragma once

#include "planner/ir/findings.h"

#include <optional>
#include <vector>

namespace gradplan {

/// Decides when a plan has gone stale. All ranks feed it the same merged facts, so all agree.
class Replanner {
public:
  /// How many rounds must leave the first plan. Each later plan gets four times as long.
  static constexpr uint32_t kFirstPatience = 3;
  /// This many rounds in a row on the plan clear its record.
  static constexpr uint32_t kRoundsToForgive = 32;
  /// A gradient that was seen this recently belongs in a new plan, traced or not.
  static constexpr uint32_t kRecentRounds = 8;

  explicit Replanner(size_t parameters) : lastSeen_(parameters) {}

  /// Takes a round's facts, and whether it fell short in a way that they do not show. Returns
  /// whether it left the plan.
  bool observe(llvm::ArrayRef<uint8_t> facts, bool fellShort = false);

  /// While so, rounds are traced, and the first of them to leave the plan gives the next.
  bool isStale() const { return departures_ >= patience_; }
  void notePlanned(bool isFirst);

  /// The part of the old plan to merge into a new one, if a recent gradient was not in this round.
  std::optional<Findings> stillNeeded(const Findings& old) const;

private:
  std::vector<uint64_t> lastSeen_;
  uint64_t round_ = kRecentRounds;
  uint32_t patience_ = kFirstPatience;
  uint32_t departures_ = 0;
  uint32_t calm_ = 0;
};

} // namespace gradplan
