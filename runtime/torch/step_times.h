#pragma once

#include "passes/passes.h"
#include "runtime/torch/stopwatch.h"

namespace gradplan {

class Channel;

/// One rank's part in a round. It is empty on a rank that ran no step.
struct TimedStep {
  std::vector<Stopwatch> forwards;
  /// With a lap for each of the completions that are timed.
  std::optional<Stopwatch> backward;
};

/// A collective. The slowest rank's usual times, which are zero if no rank has a reading.
///
/// A device can lag its host by several steps. The latest two count only if it has finished them,
/// so that waiting for the others never leaves it without work.
StepTimes agreeOnTimes(const Channel& channel, llvm::ArrayRef<TimedStep> steps,
                       llvm::ArrayRef<ParameterId> completions);

} // namespace gradplan
