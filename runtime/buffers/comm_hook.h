#pragma once

#include "planner/trace/model.h"
#include "runtime/buffers/bucket_buffer.h"
#include "runtime/buffers/settings.h"

#include <llvm/ADT/DenseSet.h>

namespace gradplan {

/// Hands gradients to the trainer's communication hook, once backward has ended.
///
/// A hook may keep state for each bucket and issue collectives from any thread, as PowerSGD does.
/// So a bucket never changes, goes exactly once in each round, and its collectives are done before
/// the next goes. Its answer may still wait for a later bucket.
class HookedBuckets {
public:
  /// Replaces the `wanted` gradients with what the hook makes of them. Returns how many bytes it
  /// was given.
  int64_t average(const Channel& channel, const BufferSettings& settings, const Model& model,
                  const ParameterIds& wanted, llvm::MutableArrayRef<Gradient> gradients);

private:
  std::vector<ParameterIds> buckets_;
  llvm::DenseSet<ParameterId> placed_;
};

} // namespace gradplan
