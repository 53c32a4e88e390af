#pragma once

#include <cstdint>
#include <string>

namespace gradplan {

/// Plays a few rounds of the protocol on made-up ranks, models and plans, which the seed decides.
/// Returns what went wrong, or nothing.
std::string simulate(uint64_t seed);

} // namespace gradplan
