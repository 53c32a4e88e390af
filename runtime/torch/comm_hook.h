#pragma once

#include "planner/schedule/schedule.h"
#include "runtime/torch/slab.h"

namespace gradplan {

/// Hands gradients to the trainer's communication hook, once backward has ended.
///
/// A hook may keep state for each bucket and issue collectives from any thread, as PowerSGD does.
/// So a bucket never changes, goes exactly once in each round, and its collectives are done before
/// the next goes. Its answer may still wait for a later bucket.
class HookedBuckets {
public:
  /// Replaces the `wanted` gradients, which are the schedule's completions, with what the hook
  /// makes of them. Returns how many bytes it was given.
  int64_t average(const Channel& channel, const Options& options, Schedule wanted,
                  llvm::MutableArrayRef<Gradient> gradients);

private:
  void addBucketsForNewcomers(const Options& options, Schedule wanted);

  std::vector<ParameterIds> buckets_;
};

/// Empty for an empty hook.
DeferredCommHook defer(CommHook hook);

/// A line that must be the same on all ranks.
std::string describeCompression(const Options& options);

} // namespace gradplan
