#pragma once

#include "planner/ir/findings.h"
#include "planner/ir/prediction.h"

namespace gradplan {

/// SVG of the parts of memory, stacked, over one step and against the device's size.
std::string drawMemory(const MemoryUse& use, const JobPrediction& predicted);

} // namespace gradplan
