#pragma once

#include "planner/ir/prediction.h"
#include "planner/ir/schedule.h"

namespace gradplan {

/// The largest batch that would fit, if all activations and temporaries grew with it. Some do not,
/// so from a small batch this guesses too low.
int64_t guessLargestBatch(const Job& job, const JobPrediction& predicted);

/// What would make a job fit, or else use the memory that it leaves. The arguments are those of
/// `predictJob`, and its result.
std::vector<Remedy> findRemedies(const Schedule& schedule, const MemoryUse& use,
                                 const StepPrediction& step, const JobPrediction& predicted);

} // namespace gradplan
