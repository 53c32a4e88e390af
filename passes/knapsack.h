#pragma once

#include "planner/ir/parameter.h"

namespace gradplan {

/// A segment that could keep its activations, from its forward until its backward.
struct Candidate {
  /// What keeping them takes, and the recompute that it spares.
  int64_t bytes = 0;
  Microseconds time = 0;
  /// What this segment and those before it may keep together. It is the budget, less the most that
  /// the step needs otherwise while no later segment is waiting for backward.
  int64_t room = 0;
};

/// Of candidates in the order of the forward, those that spare the most time. Ties go to the fewer
/// bytes, and then to the later segments.
std::vector<bool> chooseToKeep(llvm::ArrayRef<Candidate> candidates);

} // namespace gradplan
