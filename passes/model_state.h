// Decisions that make gradients and optimizer state fit a memory budget. A plan takes them from a
// profile, and a live run from what its ranks have measured.

#pragma once

#include "planner/ir/schedule.h"

namespace gradplan {

/// What is left of a budget with every saved tensor evicted and no bucket. It may be negative.
struct Headroom {
  /// At the peak of forward and backward.
  int64_t inStep = 0;
  /// As the optimizer begins its step.
  int64_t atUpdate = 0;

  /// The least that is left once the optimizer has taken these. Below 0, its state must be sharded.
  int64_t after(int64_t newState, int64_t temporaries) const {
    return std::min(inStep, atUpdate - temporaries) - newState;
  }
};

/// Keeps the first buckets, as far as they fit in `room` beside the gradients. The other gradients
/// are averaged when backward has ended. Buckets that gradients move into become lazy instead.
void fitBuckets(const Findings& findings, int64_t room, bool gradientViews, Program& program);

/// Gives an owner to each of `ids` that has none. Owners never change.
void assignOwners(llvm::ArrayRef<Parameter> parameters, const ParameterIds& ids, uint32_t ranks,
                  Sharding& sharding);

} // namespace gradplan
