#pragma once

#include "planner/ir/tape.h"

namespace gradplan {

/// The order in which a segment gives up its saved values. For any price of a byte, taking the
/// evictions that cost less gives the least sum of recompute time and priced memory.
std::vector<Eviction> planEvictions(const Tape& tape);

} // namespace gradplan
