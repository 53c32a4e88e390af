#pragma once

#include "runtime/memory/record/rerun.h"

namespace gradplan {

/// Runs a tape's operators with LibTorch. A `Recorder` fills it in.
struct TapeKernels : Kernels {
  struct Saved {
    /// Empty for a tensor that stays as it is, or that autograd has dropped.
    std::optional<ValueId> value;
    std::optional<Geometry> geometry;
  };

  void refresh(Values& values) const override;
  void run(uint32_t op, Values& values) const override;
  void rerun(Values& values) const override;

  /// One for each operator. Those that no saved value comes from are null.
  std::vector<std::unique_ptr<KernelCall>> calls;
  std::vector<std::pair<ValueId, std::shared_ptr<EscapedStorage>>> escaped;
  std::vector<at::Tensor> weights;
  std::optional<Rerun> checkpoint;
  /// For a rerun: one for each tensor that autograd has saved, in order.
  std::vector<Saved> saved;
};

} // namespace gradplan
