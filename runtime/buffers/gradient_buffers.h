#pragma once

#include "runtime/buffers/comm_hook.h"
#include "runtime/protocol/gradients.h"
#include "runtime/protocol/weights.h"

namespace gradplan {

/// A model's `.grad` tensors, and the memory in which they are averaged.
class GradientBuffers final : public Gradients {
public:
  GradientBuffers(const Model& model, const Weights& weights, BufferSettings settings);

  /// After a change, follow the plan afresh.
  BufferSettings settings;
  /// If set, it is called as a bucket is about to go, and what it returns when that is back.
  std::function<std::function<void()>(size_t bucket)> watchLaunch;
  /// Set it before the first round, and whenever the group gets another.
  const Channel* channel = nullptr;

  Gradient& gradient(ParameterId id) { return gradients_[id]; }
  llvm::ArrayRef<Gradient> gradients() const { return gradients_; }
  int64_t bytesSent() const { return bytesSent_; }

  /// The id stands for a new parameter, which may have a gradient. Then follow a program.
  void adopt(ParameterId id);

  /// Takes the memory of the plan's buckets, if it has not yet. Lazy ones give theirs back instead.
  void reserveMemory();

  void follow(const Program& program) override;

  GradientState inspect(ParameterId id) const override;
  bool hadMisfit(size_t launchedBuckets) const override;
  bool isStuck(size_t bucket) const override { return buckets_[bucket].buffer.isStuck(); }
  const ParameterIds& crowdedTables() const override { return crowdedTables_; }
  bool hasCommHook() const override { return static_cast<bool>(settings.commHook); }
  std::string describeCompression() const override;

  void launch(size_t bucket, bool blank) override;
  void finishBucket(size_t bucket, llvm::ArrayRef<Route> routes) override;

  void repair(llvm::ArrayRef<ParameterIds> packs, bool frugal) override;
  void runCommHook(const ParameterIds& ids) override;
  void averageRows(ParameterId table) override;
  void averageSparse(const ParameterIds& ids) override;

  ParameterIds findDiffering(const ParameterIds& unchanged) const override;

  void settle(ParameterId id, std::optional<bool> isCopied) override {
    gradients_[id].settle(isCopied);
  }
  void setAside() override;
  void restore() override;
  void endPass() override;

private:
  struct PlannedBucket {
    ParameterIds parameters;
    BucketBuffer buffer;
  };

  struct TableLayout {
    ParameterId table;
    /// From when the plan was taken up. No buffer checks a table that has no bucket.
    std::string layout;
  };

  llvm::SmallVector<Gradient*> gradientsOf(const ParameterIds& ids);
  BucketBuffer layOut(const ParameterIds& ids, BufferOptions options);
  void releaseLazyMemory();
  void clearTable(ParameterId id);
  void sendRows(ParameterId id, SplitTable& table, const at::Tensor& mean);

  const Model& model_;
  const Weights& weights_;
  SharedVersions sharedVersions_;
  std::vector<Gradient> gradients_;
  std::vector<PlannedBucket> buckets_;
  bool isLazy_ = false;
  HookedBuckets hooked_;
  std::vector<TableLayout> splitTables_;
  ParameterIds crowdedTables_;
  /// For each gradient that is to be repaired, the mean of the part that only its bucket has.
  llvm::DenseMap<ParameterId, at::Tensor> remainders_;
  /// Zeros that an abandoned round sends for buckets whose own memory is in use.
  at::Tensor spare_;
  std::vector<at::Tensor> setAside_;
  int64_t bytesSent_ = 0;
};

} // namespace gradplan
