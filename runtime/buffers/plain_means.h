#pragma once

#include "runtime/buffers/gradient_buffers.h"
#include "runtime/protocol/checks/audit.h"

namespace gradplan {

/// Averages each gradient with an all-reduce of its own. The local values wait on the host, so that
/// a job that only just fits on its device can be checked too.
class PlainMeans final : public ReferenceMeans {
public:
  explicit PlainMeans(GradientBuffers& buffers) : buffers_(buffers) {}

  void beforeLaunch(const ParameterIds& ids) override;
  void afterLaunch(const ParameterIds& ids) override;
  void keepLocalValues() override;
  std::optional<WrongMean> findWrongMean(const ParameterIds& ids) override;
  void clear() override { parts_.clear(); }

private:
  void keepPart(ParameterId id);
  /// The largest error that rounding does not explain, or 0.
  double errorOf(ParameterId id) const;

  GradientBuffers& buffers_;
  /// Flat, and together the local gradient: what a bucket took away, and what came after.
  llvm::DenseMap<ParameterId, std::vector<at::Tensor>> parts_;
};

} // namespace gradplan
