#pragma once

#include "runtime/memory/segment_call.h"

namespace gradplan {

/// A call of a reentrant checkpoint. To keep its activations, it runs the function with gradients
/// on in the forward already, and hands that graph to the checkpoint's nested backward. So each
/// parameter gets the same contributions, whether or not there is a recompute.
class ReentrantCall : SegmentCall {
public:
  using Function = std::function<std::vector<at::Tensor>()>;

  ReentrantCall(Budget& budget, const SegmentId& id, at::TensorList inputs)
      : SegmentCall(budget, Kind::Reentrant, id, inputs) {}

  /// These take the place of the checkpoint's two calls of its function, on these `inputs`.
  std::vector<at::Tensor> forward(const Function& function, at::TensorList inputs);
  std::vector<at::Tensor> backward(const Function& function, at::TensorList inputs);

private:
  struct InnerGraph;
};

} // namespace gradplan
