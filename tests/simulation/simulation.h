#pragma once

#include "tests/simulation/trainer.h"

namespace gradplan::simulation {

/// Runs the real protocol on made-up ranks, models and plans, which the seed decides. Returns what
/// went wrong, or nothing.
std::string simulate(uint64_t seed, Coverage& coverage);

} // namespace gradplan::simulation
