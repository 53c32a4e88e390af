#pragma once

#include "passes/model_state.h"
#include "planner/cost/memory_reading.h"
#include "planner/ir/device.h"
#include "runtime/protocol/transport.h"

#include <functional>

namespace gradplan {

/// Finds what a memory budget leaves for buckets and optimizer state, on the rank that has least.
///
/// The ranks review that in their first round, and again when one has gone over its budget. Other
/// rounds cost no message.
class BudgetWatch {
public:
  /// Empty on a rank with no budget.
  std::function<std::optional<MemoryReading>()> gauge;

  /// Call when backward has ended, with the memory that buckets take beside the gradients.
  bool wantsReview(int64_t bucketBytes);
  /// A collective. Returns the room for buckets.
  int64_t review(const Transport& transport, llvm::ArrayRef<Parameter> trained);
  /// These two bracket the optimizer's step, whose peak counts too.
  void endRound() const { read(); }
  void noteUpdate();
  /// The next step leaves more room than was reviewed.
  void noteSharding() { awaitsUpdate_ = true; }

  int64_t reviews() const { return reviews_; }
  /// Set if the state of some optimizer might not fit. The same on all ranks.
  const std::optional<Headroom>& scarceHeadroom() const { return scarce_; }

private:
  std::optional<MemoryReading> read() const { return gauge ? gauge() : std::nullopt; }
  void notePeak(int64_t peak);

  int64_t budget_ = kMaxBytes;
  /// The level at the end of backward without buckets, and how far the step and the update go above
  /// it.
  int64_t level_ = 0;
  int64_t stepGrowth_ = 0;
  int64_t updateGrowth_ = 0;
  /// The highest peak that has called for a review, while the budget cannot be met.
  int64_t unmetPeak_ = 0;
  int64_t reviews_ = 0;
  int64_t rounds_ = 0;
  bool isDue_ = false;
  bool hasUpdated_ = false;
  bool awaitsUpdate_ = false;
  std::optional<Headroom> scarce_;
};

/// Whether a first step might not fit beside what is in use. Its activations are not known yet.
inline bool isCrowded(const MemoryReading& reading, int64_t gradientBytes) {
  return reading.level + gradientBytes > reading.budget / 4 * 3;
}

} // namespace gradplan
