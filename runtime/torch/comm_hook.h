#pragma once

#include "planner/schedule/schedule.h"
#include "runtime/torch/slab.h"

namespace gradplan {

/// Hands gradients to the trainer's communication hook, once backward has ended.
///
/// A hook may keep state for each bucket and issue collectives from any thread, as PowerSGD does.
/// So a bucket never changes, goes exactly once in each round, and is done before the next starts.
class HookedBuckets {
public:
  /// Replaces the `wanted` gradients, which are the schedule's completions, with what the hook
  /// makes of them. Returns how many bytes it was given.
  int64_t average(const Options& options, Schedule wanted,
                  llvm::MutableArrayRef<Gradient> gradients);

private:
  void addBucketsForNewcomers(const Options& options, Schedule wanted);

  std::vector<ParameterIds> buckets_;
};

/// A line that must be the same on all ranks.
std::string describeCompression(const Options& options);

} // namespace gradplan
