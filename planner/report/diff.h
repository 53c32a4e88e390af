#pragma once

#include "planner/ir/schedule.h"

namespace gradplan {

enum class DiffScope : uint8_t {
  /// The parameters, and what was found of the iteration.
  Findings,
  /// Also the link and what was decided for it.
  Decisions,
};

/// How `after` differs from `before`, or nothing if it does not. Times are left out: no two traces
/// of a live run share them.
std::string diff(const Schedule& before, const Schedule& after, DiffScope scope);

} // namespace gradplan
