#pragma once

#include "runtime/memory/record/ambient_state.h"
#include "runtime/memory/record/saved_tensor.h"

namespace gradplan {

/// One of the script's own checkpoints, which can be run again as the script wrote it.
class Rerun {
public:
  Rerun(std::function<void()> function, at::TensorList inputs, c10::Device device);

  /// The tensors that autograd saves in it, in order.
  std::vector<at::Tensor> run() const;

  static bool isRunning();
  /// Hooks that collect a saved tensor, if this thread is in a rerun that wants it.
  static std::unique_ptr<SavedTensor> hooks();

private:
  std::function<void()> function_;
  AmbientState state_;
  std::vector<std::pair<c10::VariableVersion, uint32_t>> versions_;
};

} // namespace gradplan
