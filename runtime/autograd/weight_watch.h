#pragma once

#include "runtime/device/timestamp.h"

#include <ATen/core/Tensor.h>
#include <llvm/ADT/DenseMap.h>

namespace gradplan {

/// Notices post-accumulate hooks that change their parameter through a fused optimizer or `.data`.
///
/// Those leave the version alone, so only the values show them. Comparing is slow, and is done ever
/// more rarely. The host waits for the device only after a parameter's first comparison, and then
/// once for all of them. Later answers are read when they have arrived.
class WeightWatch {
public:
  /// Call around the hooks, on their stream.
  void before(ParameterId id, const at::Tensor& parameter);
  void after(ParameterId id, const at::Tensor& parameter);

  /// Call when backward has ended.
  std::optional<ParameterId> takeChanged();

private:
  struct Watched {
    uint64_t contributions = 0;
    at::Tensor copy;
  };

  struct Comparison {
    ParameterId parameter;
    bool isFirst;
    /// On the host, once the device has come to `arrival`.
    at::Tensor isSame;
    Timestamp arrival;
  };

  llvm::DenseMap<ParameterId, Watched> watched_;
  std::vector<Comparison> pending_;
};

} // namespace gradplan
