#pragma once

#include "planner/ir/link.h"

namespace gradplan {

/// The link between two ranks that a user names: `nvlink`, `infiniband`, `ethernet`, or what one
/// connection carries each way and the time of a hop, as in `25GB/s,5us` or `100Gb/s`.
llvm::Expected<Link> parseLink(llvm::StringRef text);

/// A link that is assumed and not measured, so that it is the same in every run.
Link usualLink(uint32_t ranks, bool onDevice);

} // namespace gradplan
