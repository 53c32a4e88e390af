#pragma once

#include "planner/trace/model.h"
#include "runtime/protocol/progress.h"
#include "runtime/protocol/status.h"
#include "runtime/torch/comm_hook.h"

namespace gradplan {

/// Moves one model's gradients: through their buckets, and by repair where those fell short.
class Reducer {
public:
  Reducer(const Model& model, const Options& options);

  Gradient& gradient(ParameterId id) { return gradients_[id]; }
  const Gradient& gradient(ParameterId id) const { return gradients_[id]; }
  llvm::ArrayRef<Gradient> gradients() const { return gradients_; }
  Progress& progress() { return progress_; }
  const Progress& progress() const { return progress_; }
  int64_t bytesSent() const { return bytesSent_; }

  /// Call between rounds.
  void follow(const Schedule& plan);
  /// Takes the memory of the plan's buckets, if it has not yet. Lazy ones give theirs back instead.
  void reserveMemory();

  const ParameterIds& splitTables() const { return splitTables_; }
  /// The split tables of which this round sent most rows late. The same on all ranks.
  const ParameterIds& crowdedTables() const { return crowdedTables_; }
  void endPass();

  void launch(const Channel& channel, size_t bucket, bool blank);
  const Slab& slab(size_t bucket) const { return buckets_[bucket].slab; }
  /// Its number and first parameter, in words.
  std::string nameBucket(size_t bucket) const;

  /// Call once the buckets have gone.
  Report report() const;

  /// A collective if some gradient seems untouched on all ranks. Such a one differs between them
  /// only if it was written unseen, and this adds that to the `merged` facts.
  void findUnseenWrites(const Channel& channel, Report& merged) const;

  /// Takes all ranks' facts and makes each `.grad` the mean. Returns whether that took a repair.
  bool finish(const Channel& channel, const Report& merged);

  /// Takes the gradients as they are now as the ones that all ranks share.
  void settle(llvm::ArrayRef<uint8_t> facts);

  /// A line that must be the same on all ranks for the parameter to share a slab.
  std::string layoutOf(ParameterId id) const;

private:
  struct BucketSlab {
    ParameterIds parameters;
    Slab slab;
  };

  /// For each gradient that is being repaired, the mean of the part that only its bucket has.
  using Remainders = llvm::DenseMap<ParameterId, at::Tensor>;

  BucketSlab layOut(const Bucket& bucket, bool asViews);
  void releaseLazyMemory();
  void clearTable(ParameterId id);
  bool hadMisfit() const;
  /// The same on ranks that would lay out any slab alike.
  uint64_t layoutDigest() const;
  void requireSameLayouts(const Channel& channel, llvm::ArrayRef<ParameterId> ids) const;
  uint8_t factsOf(ParameterId id, bool misfit) const;
  void publish(const Channel& channel, BucketSlab& bucket, llvm::ArrayRef<uint8_t> facts,
               Remainders& remainders);
  void repair(const Channel& channel, llvm::ArrayRef<ParameterId> ids,
              const Remainders& remainders);
  void averageRowsAlone(const Channel& channel, ParameterId id);
  void sendRows(const Channel& channel, ParameterId id, SplitTable& table, const at::Tensor& mean);
  Route routeOf(ParameterId id, llvm::ArrayRef<uint8_t> facts) const;

  const Model& model_;
  const Options& options_;
  SharedVersions sharedVersions_;
  std::vector<Gradient> gradients_;
  Progress progress_;
  std::vector<BucketSlab> buckets_;
  /// Zeros that an abandoned round sends for buckets whose own memory is in use.
  at::Tensor spare_;
  HookedBuckets hooked_;
  ParameterIds splitTables_;
  ParameterIds crowdedTables_;
  /// Theirs when the plan was taken up. No slab checks a table that has no bucket.
  std::vector<std::string> tableLayouts_;
  int64_t bytesSent_ = 0;
};

} // namespace gradplan
