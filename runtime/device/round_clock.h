#pragma once

#include "planner/report/run_summary.h"
#include "runtime/device/timestamp.h"

#include <deque>

namespace gradplan {

/// Times the latest rounds on the device, and never waits for it.
class RoundClock {
public:
  void endBackward(c10::Device device) { backwardEnd_.emplace(device); }
  /// Call when the gradients of round `number` are the means. Further calls for it do nothing.
  void endRound(c10::Device device, int64_t number);

  /// Empty until the device has finished two rounds.
  std::optional<RoundTimes> medians() const;

private:
  struct Round {
    int64_t number;
    Timestamp backwardEnd;
    Timestamp end;
  };

  std::optional<Timestamp> backwardEnd_;
  std::deque<Round> rounds_;
};

} // namespace gradplan
