#pragma once

#include "planner/ir/parameter.h"

#include <c10/core/Event.h>

#include <memory>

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

} // namespace gradplan
