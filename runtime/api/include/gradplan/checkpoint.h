#pragma once

#include "gradplan/export.h"

#include <ATen/core/Tensor.h>

#include <concepts>
#include <functional>
#include <vector>

namespace gradplan {

using Tensors = std::vector<at::Tensor>;

/// Calls `function` without keeping its activations, and calls it again in backward with the same
/// random numbers and autocast settings. So whatever it captures must live until then, and must
/// not be an activation: pass those as inputs.
///
/// The parameters that it uses train even if no input needs a gradient. It is reentrant, so
/// `torch::autograd::grad` cannot go through it.
GRADPLAN_API Tensors checkpoint(std::function<Tensors(const Tensors&)> function,
                                const Tensors& inputs);

/// The same for a function or module that takes tensors and returns one.
template <typename Function, std::same_as<at::Tensor>... Inputs>
at::Tensor checkpoint(Function function, const Inputs&... inputs) {
  const auto spread = [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return [function = std::move(function)]([[maybe_unused]] const Tensors& all) mutable {
      return Tensors{function(all[kIndex]...)};
    };
  };
  return checkpoint(spread(std::index_sequence_for<Inputs...>()), Tensors{inputs...}).front();
}

} // namespace gradplan
