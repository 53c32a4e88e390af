#include "runtime/memory/record/tape_kernels.h"

#include <ATen/ops/alias.h>
#include <ATen/record_function.h>

namespace gradplan {

void TapeKernels::refresh(Values& values) const {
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

void TapeKernels::run(uint32_t op, Values& values) const {
  calls[op]->runAgain(values);
}

void TapeKernels::rerun(Values& values) const {
  TORCH_INTERNAL_ASSERT(checkpoint.has_value());
  const std::vector<at::Tensor> tensors = checkpoint->run();
  TORCH_CHECK(tensors.size() == saved.size(), "gradplan: a checkpoint saved ", saved.size(),
              " tensors in the forward, and ", tensors.size(), " when it ran again");
  for (const auto& [entry, tensor] : llvm::zip(saved, tensors)) {
    const auto& [value, geometry] = entry;
    if (!value)
      continue;
    TORCH_CHECK(!geometry || geometry->describes(tensor),
                "gradplan: a checkpoint saved a tensor of another shape or type when it ran again");
    values[*value] = geometry ? Data(std::make_shared<Snapshot>(tensor.storage()))
                              : Data(std::make_shared<at::Tensor>(tensor));
  }
}

} // namespace gradplan
