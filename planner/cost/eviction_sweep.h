#pragma once

#include "planner/ir/findings.h"

#include <set>

namespace gradplan {

/// The time that an eviction adds for each byte that it frees. A rerun comes after all others.
double priceOf(const Eviction& eviction);

/// Each segment's next eviction, as its price and the segment's place in the forward. The cheapest
/// comes first, and of equals the earliest, which backward needs last.
using EvictionQueue = std::set<std::pair<double, uint64_t>>;

/// What tensors may take of a budget. The rest is for small ones that a meter cannot see.
constexpr int64_t usablePartOf(int64_t budget) {
  return budget - (budget / 256);
}

/// Goes through a step as a live run does: segments keep what they save until room is short.
class EvictionSweep {
public:
  struct Holder {
    uint32_t segment = 0;
    /// When it holds its saved tensors, from the start of the step.
    Microseconds from = 0;
    Microseconds until = 0;
    std::vector<Eviction> evictions;
    /// How many of them it may take, and has taken.
    size_t allowed = 0;
    uint32_t taken = 0;
  };

  /// The outermost segments, in the order of the forward. Each may take all of its evictions.
  EvictionSweep(const Findings& findings, const MemoryUse& use);

  /// Evicts until what is held at this time fits in `room`, if it can. Returns the bytes held.
  int64_t advance(Microseconds time, int64_t room);

  std::vector<Holder> holders;
};

} // namespace gradplan
