#pragma once

#include "passes/passes.h"
#include "runtime/protocol/transport.h"

namespace gradplan {

/// Gives all ranks the same schedule, or all an error, from the traces of those that have one.
/// `kept` is merged in, and must be the same on all ranks. Unless it `usesClock`, the times of the
/// traces play no part.
llvm::Expected<Schedule> planTogether(const Transport& transport, const std::optional<Graph>& trace,
                                      std::optional<Findings> kept, const PlanOptions& options,
                                      bool usesClock);

} // namespace gradplan
