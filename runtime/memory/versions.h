#pragma once

#include <ATen/core/Tensor.h>

namespace gradplan {

/// The version counters of some tensors, which show changes in place. It keeps no tensor alive.
class Versions {
public:
  void add(const at::Tensor& tensor) {
    if (tensor.defined() && !tensor.is_inference())
      counters_.push_back(tensor.unsafeGetTensorImpl()->version_counter());
  }

  void add(at::TensorList tensors) {
    for (const at::Tensor& tensor : tensors)
      add(tensor);
  }

  /// It grows with each change.
  int64_t sum() const {
    int64_t total = 0;
    for (const c10::VariableVersion& counter : counters_)
      total += counter.current_version();
    return total;
  }

private:
  std::vector<c10::VariableVersion> counters_;
};

} // namespace gradplan
