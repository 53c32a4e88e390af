#pragma once

#include "passes/passes.h"
#include "planner/trace/model.h"
#include "runtime/protocol/progress.h"
#include "runtime/protocol/status.h"
#include "runtime/torch/slab.h"

namespace gradplan {

/// Moves one model's gradients: through their buckets, and by repair where those fell short.
class Reducer {
public:
  Reducer(const Model& model, PlanOptions options);

  Gradient& gradient(ParameterId id) { return gradients_[id]; }
  Progress& progress() { return progress_; }
  const Progress& progress() const { return progress_; }
  int64_t bytesSent() const { return bytesSent_; }

  /// Call between rounds.
  void follow(const Schedule& schedule);

  const ParameterIds& splitTables() const { return splitTables_; }
  /// The split tables of which this round sent most rows late. The same on all ranks.
  const ParameterIds& crowdedTables() const { return crowdedTables_; }
  void endPass();

  void launch(const Channel& channel, size_t bucket);

  /// Writes this rank's `GradientFact`s, once its buckets have gone.
  void report(llvm::MutableArrayRef<uint8_t> facts) const;
  bool hadMisfit() const;

  /// Takes all ranks' facts and makes each `.grad` the mean. Returns whether that took a repair.
  bool finish(const Channel& channel, llvm::ArrayRef<uint8_t> facts);

  /// Takes the gradients as they are now as the ones that all ranks share.
  void settle();

  /// A line that must be the same on all ranks for the parameter to share a slab.
  std::string layoutOf(ParameterId id) const;

private:
  struct BucketSlab {
    ParameterIds parameters;
    Slab slab;
  };

  std::vector<BucketSlab> layOut(llvm::ArrayRef<Bucket> buckets, bool lends);
  std::vector<BucketSlab> launchRepair(const Channel& channel, llvm::ArrayRef<ParameterId> ids);
  void publish(const Channel& channel, BucketSlab& bucket, llvm::ArrayRef<uint8_t> facts);
  void averageRowsAlone(const Channel& channel, ParameterId id);
  void sendRows(const Channel& channel, ParameterId id, const SplitTable& table,
                const at::Tensor& mean);
  Route routeOf(ParameterId id, llvm::ArrayRef<uint8_t> facts) const;

  const Model& model_;
  PlanOptions options_;
  std::vector<Gradient> gradients_;
  Progress progress_;
  std::vector<BucketSlab> buckets_;
  ParameterIds splitTables_;
  ParameterIds crowdedTables_;
  /// Theirs when the plan was taken up. No slab checks a table that has no bucket.
  std::vector<std::string> tableLayouts_;
  int64_t bytesSent_ = 0;
};

} // namespace gradplan
