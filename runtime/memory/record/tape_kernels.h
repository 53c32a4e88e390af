#pragma once

#include "runtime/memory/record/rerun.h"

#include <ATen/ops/alias.h>

namespace gradplan {

/// Runs a tape's operators with LibTorch. A `Recorder` fills it in.
struct TapeKernels : Kernels {
  struct Saved {
    /// Empty for a tensor that stays as it is, or that autograd has dropped.
    std::optional<ValueId> value;
    std::optional<Geometry> geometry;
  };

  void refresh(Values& values) const override {
    for (const auto& [value, storage] : escaped) {
      if (storage->isOverwritten())
        values[value] = nullptr;
      else if (c10::Storage held = values[value] ? c10::Storage() : storage->lock())
        values[value] = std::make_shared<Snapshot>(std::move(held));
    }
    // A tracer knows a segment by the weights that its recompute reads. A replay has only storages.
    if (at::hasGlobalCallbacks()) {
      const at::AutoGradMode asInRecompute(true);
      for (const at::Tensor& weight : weights)
        at::alias(weight);
    }
  }

  void run(uint32_t op, Values& values) const override { calls[op]->runAgain(values); }

  void rerun(Values& values) const override {
    TORCH_INTERNAL_ASSERT(checkpoint.has_value());
    const std::vector<at::Tensor> tensors = checkpoint->run();
    TORCH_CHECK(tensors.size() == saved.size(), "gradplan: a checkpoint saved ", saved.size(),
                " tensors in the forward, and ", tensors.size(), " when it ran again");
    for (const auto& [entry, tensor] : llvm::zip(saved, tensors)) {
      const auto& [value, geometry] = entry;
      if (!value)
        continue;
      TORCH_CHECK(
          !geometry || geometry->describes(tensor),
          "gradplan: a checkpoint saved a tensor of another shape or type when it ran again");
      values[*value] = geometry ? Data(std::make_shared<Snapshot>(tensor.storage()))
                                : Data(std::make_shared<at::Tensor>(tensor));
    }
  }

  /// One for each operator. Those that no saved value comes from are null.
  std::vector<std::unique_ptr<KernelCall>> calls;
  std::vector<std::pair<ValueId, std::shared_ptr<EscapedStorage>>> escaped;
  std::vector<at::Tensor> weights;
  std::optional<Rerun> checkpoint;
  /// For a rerun: one for each tensor that autograd has saved, in order.
  std::vector<Saved> saved;
};

} // namespace gradplan
