#pragma once

#include "planner/ir/prediction.h"
#include "planner/ir/schedule.h"

namespace gradplan {

/// The highest peak that fits on the device, whose size must be known.
int64_t largestPeak(const Device& device);

/// The budget that "auto" takes on a GPU of this size, of which torch's allocator can have
/// `available`. It is `largestPeak`, unless more than the usual share is out of the allocator's
/// reach.
int64_t automaticBudget(int64_t size, int64_t available);

/// What one of the program's buckets takes. A tied table that is split keeps a copy of what it has
/// sent, and so counts twice.
int64_t bucketMemory(const Findings& findings, const Program& program, const Bucket& bucket);

/// A steady step's memory and speed. `use` adds to the schedule's findings, and `step` is what
/// `predictStep` says of it.
JobPrediction predictJob(const Schedule& schedule, const MemoryUse& use,
                         const StepPrediction& step);

/// The largest batch that would fit, if all activations and temporaries grew with it. Some do not,
/// so from a small batch this guesses too low.
int64_t guessLargestBatch(int64_t batch, const JobPrediction& predicted);

/// The recompute that the program's budget spares in each micro-batch.
Microseconds sparedTime(const Findings& findings, const Program& program);

} // namespace gradplan
