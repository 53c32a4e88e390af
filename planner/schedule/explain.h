#pragma once

#include "planner/schedule/schedule.h"

namespace gradplan {

/// Puts a schedule's records into words. It derives no finding of its own.
std::string explain(const Schedule& schedule);

/// Why a parameter got no gradient, and the fix where there is one.
llvm::StringRef explain(UnusedCause cause);

} // namespace gradplan
