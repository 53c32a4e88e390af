#pragma once

#include "runtime/device/timestamp.h"
#include "runtime/protocol/planning/step_times.h"

#include <map>

namespace gradplan {

/// Times the work that a device is given from construction to `stop`. Only reading waits for it.
class DeviceStopwatch final : public Stopwatch {
public:
  explicit DeviceStopwatch(c10::Device device) : device_(device), start_(device) {}

  /// A later lap of the same parameter replaces an earlier one.
  void lap(ParameterId id) { laps_.insert_or_assign(id, Timestamp(device_)); }
  void stop() { end_.emplace(device_); }

  bool isReady() const override { return end_ && end_->isReached(); }
  std::optional<Microseconds> read() const override {
    return end_ ? std::optional(end_->since(start_)) : std::nullopt;
  }
  std::optional<Microseconds> readLap(ParameterId id) const override {
    return laps_.contains(id) ? std::optional(laps_.at(id).since(start_)) : std::nullopt;
  }

private:
  c10::Device device_;
  Timestamp start_;
  std::map<ParameterId, Timestamp> laps_;
  std::optional<Timestamp> end_;
};

} // namespace gradplan
