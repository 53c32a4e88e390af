#pragma once

#include "planner/ir/link.h"
#include "runtime/c10d/channel.h"

namespace gradplan {

/// Times a few all-reduces on `device`, of no more than the gradients' size and within the cap.
/// A collective, with the same result on all ranks.
Link measureLink(const Channel& channel, c10::Device device, int64_t gradientBytes,
                 std::optional<int64_t> capBytes);

} // namespace gradplan
