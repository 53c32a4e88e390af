#pragma once

#include "passes/passes.h"
#include "runtime/torch/channel.h"

namespace gradplan {

/// Throws a MismatchError on all ranks, quoting the first line that differs, unless all give the
/// same description.
void requireSameOnAllRanks(const Channel& channel, const std::string& description);

/// Gives all ranks the same schedule, from the traces of those that have one. One must. `kept` is
/// merged in, and must be the same on all ranks.
Schedule planTogether(const Channel& channel, const std::optional<Graph>& trace,
                      const std::optional<Schedule>& kept, const PlanOptions& options);

} // namespace gradplan
