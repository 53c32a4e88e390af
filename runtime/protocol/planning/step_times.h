#pragma once

#include "passes/passes.h"
#include "runtime/protocol/transport.h"

namespace gradplan {

/// The time that some work took. A device may still be at it, and then reading waits.
class Stopwatch {
public:
  virtual ~Stopwatch() = default;

  /// Whether it has been stopped, and reading it would not wait.
  virtual bool isReady() const = 0;
  /// Nothing if there was no such stop or lap.
  virtual std::optional<Microseconds> read() const = 0;
  virtual std::optional<Microseconds> readLap(ParameterId id) const = 0;
};

/// One rank's part in a round. It is empty on a rank that ran no step.
struct TimedStep {
  std::vector<std::shared_ptr<const Stopwatch>> forwards;
  /// With a lap for each of the completions that are timed.
  std::shared_ptr<const Stopwatch> backward;
};

/// A collective. The slowest rank's usual times, which are zero if no rank has a reading.
///
/// A device can lag its host by several steps. The latest two count only if it has finished them,
/// so that waiting for the others never leaves it without work.
StepTimes agreeOnTimes(const Transport& transport, llvm::ArrayRef<TimedStep> steps,
                       llvm::ArrayRef<ParameterId> completions);

} // namespace gradplan
