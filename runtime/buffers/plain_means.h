#pragma once

#include "runtime/buffers/gradient_buffers.h"
#include "runtime/protocol/checks/audit.h"

namespace gradplan {

/// Averages each gradient with an all-reduce of its own. The local values wait on the host, so that
/// a job that only just fits on its device can be checked too.
class PlainMeans final : public Audit {
public:
  PlainMeans(const Weights& weights, GradientBuffers& buffers, int64_t rounds)
      : Audit(weights, rounds), buffers_(buffers) {}

  void beforeLaunch(const ParameterIds& ids) override;
  void afterLaunch(const ParameterIds& ids) override;
  void endPass() override { parts_.clear(); }

private:
  void keepLocalValues() override;
  double errorOf(ParameterId id) const override;
  void keepPart(ParameterId id);

  GradientBuffers& buffers_;
  /// Flat, and together the local gradient: what a bucket took away, and what came after.
  llvm::DenseMap<ParameterId, std::vector<at::Tensor>> parts_;
};

} // namespace gradplan
