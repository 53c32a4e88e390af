#pragma once

#include "runtime/protocol/gradients.h"
#include "runtime/protocol/progress.h"
#include "runtime/protocol/transport.h"
#include "runtime/protocol/weights.h"

namespace gradplan {

/// Decides how each of one wrapper's gradients becomes the mean: through its bucket, or by a repair
/// where that fell short. A `merged` report has all ranks' facts, so all decide alike.
class Reducer {
public:
  Reducer(const Weights& weights, Gradients& gradients, std::optional<int64_t> capBytes)
      : weights_(weights), gradients_(gradients), capBytes_(capBytes), progress_(weights.size()) {}

  Gradients& gradients() const { return gradients_; }
  Progress& progress() { return progress_; }
  const Progress& progress() const { return progress_; }

  /// Call between rounds.
  void follow(const Program& program);

  /// From now on, gradients that have no bucket take little memory to average.
  void useSmallBuffers() { usesSmallBuffers_ = true; }

  /// Its number and first parameter, in words.
  std::string nameBucket(size_t bucket) const;
  /// The same for the first that has gone and not come back.
  std::optional<std::string> nameStuckBucket() const;

  /// Call once the buckets have gone.
  Report report() const;

  /// A collective if some gradient seems untouched on all ranks. Such a one differs between them
  /// only if it was written unseen, and this adds that to the facts.
  void findUnseenWrites(Report& merged) const;

  /// Makes each gradient the mean. Returns whether that took a repair.
  bool finish(const Transport& transport, const Report& merged);

  /// Takes the gradients as they are now as the ones that all ranks share.
  void settle(const Report& merged);

private:
  uint8_t factsOf(ParameterId id, bool misfit) const;
  void repair(const Transport& transport, const ParameterIds& ids, const Report& merged);

  const Weights& weights_;
  Gradients& gradients_;
  std::optional<int64_t> capBytes_;
  Progress progress_;
  bool usesSmallBuffers_ = false;
};

} // namespace gradplan
