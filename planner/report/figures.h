#pragma once

#include "planner/ir/prediction.h"
#include "planner/ir/schedule.h"

// SVG for the page, whose style sheet gives the colours.

namespace gradplan {

/// Text that is safe in an element or a quoted attribute.
std::string escapeHtml(llvm::StringRef text);

/// One, two or five times `least` and a power of ten, which gives at most eight ticks.
int64_t tickStep(int64_t extent, int64_t least);
std::string timeTick(Microseconds at, Microseconds step);

/// Backward, and the link under the plan and under DDP's buckets.
std::string drawTimeline(const Schedule& schedule, const Prediction& prediction);

/// The trainable parameters from left to right, and which are in segments, shared or unused.
std::string drawMap(const Schedule& schedule);

/// The parts of memory, stacked, over one step and against the device's size.
std::string drawMemory(const MemoryUse& use, const JobPrediction& predicted);

} // namespace gradplan
