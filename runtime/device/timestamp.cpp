#include "runtime/device/timestamp.h"

#include "planner/trace/clock.h"
#include "planner/trace/engine.h"
#include "runtime/device/streams.h"

#include <cmath>

namespace gradplan {

Timestamp::Timestamp(c10::Device device) : onHost_(wallClock()) {
  if (device.is_cpu())
    return;
  onDevice_ = std::make_shared<c10::Event>(device.type(), engine::timingFlag());
  onDevice_->record(currentStream(device));
}

void Timestamp::wait() const {
  if (!isReached())
    onDevice_->synchronize();
}

Microseconds Timestamp::since(const Timestamp& earlier) const {
  if (!onDevice_)
    return onHost_ - earlier.onHost_;
  wait();
  earlier.wait();
  const double milliseconds = earlier.onDevice_->elapsedTime(*onDevice_);
  return std::max<Microseconds>(std::llround(1000 * milliseconds), 0);
}

} // namespace gradplan
