#include "runtime/device/device_stopwatch.h"

namespace gradplan {

std::optional<Microseconds> DeviceStopwatch::read() const {
  return end_ ? std::optional(end_->since(start_)) : std::nullopt;
}

std::optional<Microseconds> DeviceStopwatch::readLap(ParameterId id) const {
  const auto lap = laps_.find(id);
  return lap == laps_.end() ? std::nullopt : std::optional(lap->second.since(start_));
}

} // namespace gradplan
