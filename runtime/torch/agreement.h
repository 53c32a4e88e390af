#pragma once

#include "passes/passes.h"
#include "runtime/torch/channel.h"

namespace gradplan {

/// Throws a MismatchError on all ranks, quoting the first line that differs, unless all give the
/// same description.
void requireSameOnAllRanks(const Channel& channel, const std::string& description);

/// Gives all ranks the same schedule, or all an error, from the traces of those that have one.
/// `kept` is merged in, and must be the same on all ranks. Unless it `usesClock`, the times of the
/// traces play no part.
llvm::Expected<Schedule> planTogether(const Channel& channel, const std::optional<Graph>& trace,
                                      std::optional<Schedule> kept, const PlanOptions& options,
                                      bool usesClock);

} // namespace gradplan
