#pragma once

#include "runtime/torch/channel.h"

namespace gradplan {

/// Call when a collective has failed. Returns the other ranks that do not say the same through the
/// store within two seconds, or nothing if the store cannot tell.
std::vector<int> findSilentRanks(const Channel& channel);

} // namespace gradplan
