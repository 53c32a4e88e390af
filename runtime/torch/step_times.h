#pragma once

#include "passes/passes.h"

#include <c10/core/Event.h>

#include <memory>
#include <optional>

namespace gradplan {

class Channel;

/// Times the work that a device is given from construction to `stop`. It never waits for it.
class Stopwatch {
public:
  explicit Stopwatch(c10::Device device) : device_(device), start_(mark()) {}

  void stop() { end_ = mark(); }
  /// Nothing until the device has come that far, or if it is neither a CPU nor a CUDA device.
  std::optional<Microseconds> read() const;

private:
  struct Mark {
    Microseconds onHost;
    std::shared_ptr<c10::Event> onDevice;
  };

  Mark mark() const;

  c10::Device device_;
  Mark start_;
  std::optional<Mark> end_;
};

/// One rank's part in a round. It is empty on a rank that ran no step.
struct TimedStep {
  std::vector<Stopwatch> forwards;
  std::optional<Stopwatch> backward;
};

/// A collective. The slowest rank's medians, which are zero if no rank has a reading.
StepTimes agreeOnTimes(const Channel& channel, llvm::ArrayRef<TimedStep> steps);

} // namespace gradplan
