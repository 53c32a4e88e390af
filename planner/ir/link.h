#pragma once

#include "planner/ir/parameter.h"

#include <cstdint>

namespace gradplan {

inline constexpr int64_t kMaxBandwidth = 2'000'000'000;

/// What an all-reduce costs among these ranks. The defaults stand for a small Ethernet cluster.
struct Link {
  uint32_t ranks = 2;
  /// The time of an all-reduce of nothing.
  Microseconds latency = 200;
  /// Bytes reduced in a millisecond, beyond that.
  int64_t bandwidth = 1'000'000;
  /// The share of a transfer's time that backward loses, where the two have no core to spare.
  uint32_t cpuPercent = 0;

  /// Rounds up, and leaves out the latency.
  Microseconds transferTime(int64_t bytes) const {
    return ((bytes * 1000) + bandwidth - 1) / bandwidth;
  }

  bool operator==(const Link&) const = default;
};

} // namespace gradplan
