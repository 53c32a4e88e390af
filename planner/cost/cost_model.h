#pragma once

#include "planner/ir/schedule.h"

namespace gradplan {

/// A dense gradient, or the early part of a split table, as the link sees it.
struct Load {
  ParameterId parameter = 0;
  Microseconds readyAt = 0;
  uint32_t after = 0;
  int64_t bytes = 0;
};

/// What buckets must carry, in the order in which it becomes ready.
std::vector<Load> denseLoads(const Schedule& schedule);

/// The time to find a table's touched rows, agree on them and reduce them, if no two ranks share a
/// row. The host must wait for the device to learn how many there are.
Microseconds rowExchangeTime(const Schedule& schedule, const Table& table);

/// The time that no choice of buckets could hide, if launches were free and backward took
/// `slowerPercent` longer.
Microseconds unavoidableTime(const Schedule& schedule, int64_t slowerPercent = 0);

/// The same links joining another number of ranks in a ring. This is a prediction.
Link scaleToRanks(const Link& link, uint32_t ranks);

/// How much longer than backward alone a round is predicted to take.
///
/// The link carries one bucket at a time, in order, each from when it is ready. Each launch also
/// costs the backward thread one latency. The status message starts when backward ends, beside the
/// last buckets. Touched rows go after both, and sparse gradients are left out.
Microseconds predictExposedTime(const Schedule& schedule);

/// The part of that by which backward itself is slower.
Microseconds predictSlowdown(const Schedule& schedule);

/// One bucket's time on the link.
struct Transfer {
  Microseconds readyAt = 0;
  Microseconds start = 0;
  Microseconds end = 0;
  int64_t bytes = 0;
};

/// For each bucket, under the same model.
std::vector<Transfer> predictTransfers(const Schedule& schedule);

/// DDP's default cap.
inline constexpr int64_t kDdpBucketBytes = int64_t{25} << 20;

/// The same iteration with DDP's default buckets, whole tables and no status message.
Schedule withDdpBuckets(Schedule schedule);

} // namespace gradplan
