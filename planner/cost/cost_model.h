#pragma once

#include "planner/ir/prediction.h"
#include "planner/ir/schedule.h"

namespace gradplan {

/// What buckets must carry, given the program's split tables, in the order in which it is ready.
std::vector<Completion> denseLoads(const Findings& findings, const Program& program);

/// The time to find a table's touched rows, agree on them and reduce them, if no two ranks share a
/// row. The host must wait for the device to learn how many there are.
Microseconds rowExchangeTime(const Findings& findings, const Table& table);

/// The time that no choice of buckets could hide, if launches were free and backward took
/// `slowerPercent` longer.
Microseconds unavoidableTime(const Findings& findings, const Program& program,
                             int64_t slowerPercent = 0);

/// How a step would go if it kept to the findings.
///
/// The link carries one bucket at a time, in order, each from when it is ready. Each launch also
/// slows the backward thread. The status message starts when backward ends, beside the
/// last buckets. Touched rows go after both, and then the gradients that have no room in a bucket.
/// A sharded optimizer's broadcasts come last. Sparse gradients are left out.
StepPrediction predictStep(const Findings& findings, const Program& program);

/// That for the plan and for DDP's default buckets, and the job's memory and speed.
Prediction predict(const Schedule& schedule);

/// How much slower the launches make backward itself.
Microseconds predictSlowdown(const Findings& findings, const Program& program);

/// DDP's default cap.
inline constexpr int64_t kDdpBucketBytes = int64_t{25} << 20;

/// DDP's default buckets, with whole tables.
Program ddpBuckets(const Findings& findings);

} // namespace gradplan
