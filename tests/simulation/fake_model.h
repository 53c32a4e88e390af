#pragma once

#include "runtime/protocol/gradients.h"
#include "runtime/protocol/weights.h"
#include "tests/simulation/network.h"

namespace gradplan::simulation {

/// Each gradient is one number, or missing.
using Values = std::vector<std::optional<double>>;

/// Every seventh parameter, from the fifth, has sparse gradients.
inline bool isSparse(ParameterId id) {
  return id % 7 == 4;
}

/// Gradients that are averaged over the fake network, and weights that only seem to change.
class FakeModel final : public Weights, public Gradients {
public:
  /// `index` names the wrapper on all ranks. With `mishaps`, this rank's checksums and layouts are
  /// at times late, or not those of the others.
  FakeModel(const Graph& job, size_t index, bool hasCommHook, Dice* mishaps);

  void use(const FakeTransport& transport) { transport_ = &transport; }

  Values values() const;
  void contribute(ParameterId id, double amount);
  /// As through `.data`. Does nothing unless there is a dense gradient.
  void writeUnseen(ParameterId id, double amount);
  void zeroGrad();

  /// For the checks alone: the gradients that have been given a mean since the last call, though
  /// this rank had written nothing to them since the mean before.
  ParameterIds takeRewritten() { return std::exchange(rewritten_, {}); }

  size_t size() const override { return parameters_.size(); }
  std::string name(ParameterId id) const override { return parameters_[id].name; }
  std::vector<Parameter> describe() const override { return parameters_; }
  bool isOnDevice() const override { return false; }
  std::string describeLayout(ParameterId id) const override { return name(id); }
  uint64_t hashLayouts() const override { return hasMishap() ? 1 : 0; }
  void beginChecksum(const ParameterIds& /*ids*/) override { checksum_ = hasMishap() ? 1 : 0; }
  std::optional<uint64_t> readChecksum() const override {
    return hasMishap() ? std::nullopt : checksum_;
  }
  ParameterIds findDrifted(const ParameterIds& ids) const override;
  Link measureLink(int64_t gradientBytes, std::optional<int64_t> capBytes) const override;

  void follow(const Program& program) override;
  GradientState inspect(ParameterId id) const override;
  bool hadMisfit(size_t /*launchedBuckets*/) const override { return hasMishap(); }
  bool isStuck(size_t bucket) const override;
  const ParameterIds& crowdedTables() const override { return noTables_; }
  bool hasCommHook() const override { return hasCommHook_; }
  std::string describeCompression() const override { return "none\n"; }

  void launch(size_t bucket, bool blank) override;
  void finishBucket(size_t bucket, llvm::ArrayRef<Route> routes) override;
  void repair(llvm::ArrayRef<ParameterIds> packs, bool /*frugal*/) override {
    for (const ParameterIds& ids : packs)
      average(Exchange::Kind::Repair, ids);
  }
  void runCommHook(const ParameterIds& ids) override { average(Exchange::Kind::Hook, ids); }
  void averageRows(ParameterId table) override { average(Exchange::Kind::Repair, {table}); }
  void averageSparse(const ParameterIds& ids) override { average(Exchange::Kind::Sparse, ids); }

  ParameterIds findDiffering(const ParameterIds& unchanged) const override;

  void settle(ParameterId id, std::optional<bool> isCopied) override;
  void setAside() override;
  void restore() override;
  void endPass() override {}

private:
  struct Entry {
    std::optional<double> value;
    bool hasContribution = false;
    bool hasChanged = false;
    bool hasChangedSinceLaunch = false;
  };

  struct PlannedBucket {
    ParameterIds parameters;
    const Exchange* inFlight = nullptr;
  };

  void write(ParameterId id, std::optional<double> value);
  void publish(ParameterId id, double mean);
  bool hasMishap() const { return mishaps_ && mishaps_->oneIn(8); }
  const Exchange* send(Exchange::Kind kind, const ParameterIds& ids, bool blank) const;
  void average(Exchange::Kind kind, const ParameterIds& ids);

  std::vector<Parameter> parameters_;
  Link link_;
  size_t index_;
  bool hasCommHook_;
  Dice* mishaps_;
  const FakeTransport* transport_ = nullptr;
  std::vector<Entry> gradients_;
  std::vector<bool> holdsMean_;
  ParameterIds rewritten_;
  std::vector<PlannedBucket> buckets_;
  ParameterIds noTables_;
  Values setAside_;
  std::optional<uint64_t> checksum_;
};

} // namespace gradplan::simulation
