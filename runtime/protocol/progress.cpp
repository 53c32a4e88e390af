#include "runtime/protocol/progress.h"

#include <llvm/ADT/STLExtras.h>

namespace gradplan {

void Progress::follow(const Program& program) {
  for (Count& gradient : gradients_)
    gradient = {.received = gradient.received, .completedAt = gradient.completedAt};
  const auto expect = [&](llvm::ArrayRef<Operand> operands, size_t bucket) {
    for (const auto& [id, contributions] : operands) {
      gradients_[id].planned = true;
      gradients_[id].expected = contributions;
      gradients_[id].bucket = bucket;
    }
  };
  buckets_.clear();
  for (const Bucket& bucket : program.buckets) {
    expect(bucket.operands, buckets_.size());
    buckets_.push_back({.after = bucket.after, .members = bucket.parameters()});
  }
  for (const LateReduction& late : program.lateReductions)
    expect(late.operands, kNoBucket);
  for (const RowExchange& rows : program.rowExchanges)
    gradients_[rows.table].planned = gradients_[rows.table].split = true;
  launched_ = 0;
}

void Progress::beginRound() {
  noteStragglers();
  for (BucketCount& bucket : buckets_)
    bucket.missing = bucket.missingStragglers = 0;
  for (Count& gradient : gradients_) {
    gradient.received = 0;
    gradient.completedAt = 0;
    gradient.late = false;
    if (gradient.bucket != kNoBucket && gradient.expected > 0) {
      buckets_[gradient.bucket].missing += 1;
      buckets_[gradient.bucket].missingStragglers += gradient.straggles ? 1 : 0;
    }
  }
  clock_ = launched_ = lastComplete_ = 0;
}

void Progress::contribute(ParameterId id) {
  Count& gradient = gradients_[id];
  gradient.late |= wasLaunched(id);
  ++gradient.received;
  if (gradient.received <= gradient.expected || !gradient.planned)
    gradient.completedAt = ++clock_;
  if (gradient.received != gradient.expected || gradient.bucket == kNoBucket)
    return;
  BucketCount& bucket = buckets_[gradient.bucket];
  bucket.missingStragglers -= gradient.straggles ? 1 : 0;
  if (--bucket.missing == 0)
    lastComplete_ = std::max(lastComplete_, gradient.bucket);
}

bool Progress::isDue(size_t bucket) const {
  const BucketCount& state = buckets_[bucket];
  return state.missing == 0 || (bucket < lastComplete_ && state.missingStragglers == 0);
}

// Replays the previous round's order against the buckets. Without this, a rank whose order steadily
// differs from the plan would launch too early, and need a repair, in every round.
void Progress::noteStragglers() {
  uint64_t firstOvertake = std::numeric_limits<uint64_t>::max();
  for (const BucketCount& bucket : llvm::reverse(buckets_)) {
    bool completed = true;
    uint64_t completedAt = 0;
    for (const ParameterId id : bucket.members) {
      Count& gradient = gradients_[id];
      gradient.straggles |= gradient.completedAt > firstOvertake;
      completed &= gradient.received >= gradient.expected;
      completedAt = std::max(completedAt, gradient.completedAt);
    }
    if (completed && completedAt != 0)
      firstOvertake = std::min(firstOvertake, completedAt);
  }
}

} // namespace gradplan
