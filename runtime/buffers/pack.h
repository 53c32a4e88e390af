#pragma once

#include <ATen/core/Tensor.h>

namespace gradplan {

/// Whether equal bytes in the two would mean equal values.
bool hasSameLayout(const at::Tensor& plain, const at::Tensor& other);

/// Sets each of `views`, which lie in `flat`, to its source times `scale`. An undefined source
/// stands for zeros, and a source may be the memory of its own view.
void packScaled(const at::Tensor& flat, at::TensorList views, at::TensorList sources, double scale);

/// Copies each of `views` into a target of the same layout.
void unpack(at::TensorList targets, at::TensorList views);

} // namespace gradplan
