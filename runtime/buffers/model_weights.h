#pragma once

#include "planner/trace/model.h"
#include "runtime/c10d/channel.h"
#include "runtime/device/timestamp.h"
#include "runtime/protocol/weights.h"

namespace gradplan {

/// The protocol's view of a model's parameter tensors.
class ModelWeights final : public Weights {
public:
  explicit ModelWeights(const Model& model) : model_(model) {}

  /// Set it before the first round, and whenever the group gets another.
  const Channel* channel = nullptr;

  size_t size() const override { return model_.size(); }
  std::string name(ParameterId id) const override { return model_.name(id); }
  std::vector<Parameter> describe() const override { return model_.describe(); }
  bool isOnDevice() const override { return !model_.device().is_cpu(); }

  std::string describeLayout(ParameterId id) const override;
  uint64_t hashLayouts() const override;

  void beginChecksum(const ParameterIds& ids) override;
  std::optional<uint64_t> readChecksum() const override;
  ParameterIds findDrifted(const ParameterIds& ids) const override;
  Link measureLink(int64_t gradientBytes, std::optional<int64_t> capBytes) const override;

private:
  struct Checksum {
    /// On the host, once the device has come to `arrival`.
    at::Tensor value;
    Timestamp arrival;
  };

  const Model& model_;
  std::optional<Checksum> checksum_;
};

} // namespace gradplan
