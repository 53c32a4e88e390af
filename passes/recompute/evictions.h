#pragma once

#include "planner/ir/tape.h"

#include <set>

namespace gradplan {

/// The order in which a segment gives up its saved values. For any price of a byte, taking the
/// evictions that cost less gives the least sum of recompute time and priced memory.
std::vector<Eviction> planEvictions(const Tape& tape);

/// The time that an eviction adds for each byte that it frees. A rerun comes after all others.
double priceOf(const Eviction& eviction);

/// Each segment's next eviction, as its price and the segment's place in the forward. The cheapest
/// comes first, and of equals the earliest, which backward needs last.
using EvictionQueue = std::set<std::pair<double, uint64_t>>;

/// What tensors may take of a budget. The rest is for small ones that a meter cannot see.
constexpr int64_t usablePartOf(int64_t budget) {
  return budget - (budget / 256);
}

} // namespace gradplan
