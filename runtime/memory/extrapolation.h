#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace gradplan {

/// The shapes of a call's tensors.
using Shapes = std::vector<c10::DimVector>;

Shapes shapesOf(at::TensorList tensors);

/// Bounds an amount of memory for new shapes, from what it was for others. Memory is taken never to
/// fall as an extent grows, and to grow at most with its square, as attention's does.
class Extrapolation {
public:
  void note(const Shapes& shapes, double amount);
  /// Empty if nothing comparable has been noted.
  std::optional<double> bound(const Shapes& shapes) const;

private:
  std::vector<std::pair<Shapes, double>> samples_;
};

} // namespace gradplan
