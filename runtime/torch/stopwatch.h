#pragma once

#include "planner/ir/parameter.h"

#include <c10/core/Event.h>

#include <map>
#include <memory>
#include <optional>

namespace gradplan {

/// A point in the work of a device's current stream, which the device may come to much later than
/// the host. On a CPU it is the present moment.
class Timestamp {
public:
  explicit Timestamp(c10::Device device);

  bool isReached() const { return !onDevice_ || onDevice_->query(); }
  /// Holds up the host until it is. What the device has been given since goes on.
  void wait() const;
  /// Waits for both.
  Microseconds since(const Timestamp& earlier) const;

private:
  Microseconds onHost_;
  std::shared_ptr<c10::Event> onDevice_;
};

/// Times the work that a device is given from construction to `stop`. Only reading waits for it.
class Stopwatch {
public:
  explicit Stopwatch(c10::Device device) : device_(device), start_(device) {}

  /// A later lap of the same parameter replaces an earlier one.
  void lap(ParameterId id) { laps_.insert_or_assign(id, Timestamp(device_)); }
  void stop() { end_.emplace(device_); }

  /// Whether it has been stopped, and reading it would not wait.
  bool isReady() const { return end_ && end_->isReached(); }
  /// Nothing if there was no such stop or lap.
  std::optional<Microseconds> read() const;
  std::optional<Microseconds> readLap(ParameterId id) const;

private:
  c10::Device device_;
  Timestamp start_;
  std::map<ParameterId, Timestamp> laps_;
  std::optional<Timestamp> end_;
};

} // namespace gradplan
