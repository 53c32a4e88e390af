#pragma once

#include "planner/ir/findings.h"
#include "planner/ir/text/mapping.h"

// The records of what a step computes and allocates: a graph's `profile`, and a schedule's
// `memory`.

namespace gradplan {

void mapProfile(Line line, Profile& profile);
void mapMemoryUse(Line line, MemoryUse& memory);

} // namespace gradplan
