#pragma once

#include "planner/ir/profile.h"

#include <ATen/ATen.h>
#include <torch/version.h>

namespace gradplan {

/// A call of `scaled_dot_product_attention` on meta tensors.
///
/// The conditions are those of torch's sdp_utils.cpp. From Hopper on it prefers cuDNN's kernel,
/// which keeps the same tensors as the one that is chosen here.
struct Attention {
  explicit Attention(llvm::ArrayRef<c10::IValue> arguments)
      : query(arguments[0].toTensor()), key(arguments[1].toTensor()),
        value(arguments[2].toTensor()), mask(arguments[3].toOptional<at::Tensor>()),
        dropout(arguments[4].toDouble()), isCausal(arguments[5].toBool()),
        scale(arguments[6].toOptional<double>()) {}

  /// Runs the fused kernel that torch would pick at that compute capability, which is 0 for a CPU.
  /// Empty where it would spell attention out, as the meta device does.
  std::optional<at::Tensor> runFused(int capability) const {
    if (query.dim() != 4 || key.dim() != 4 || value.dim() != 4)
      return std::nullopt;
    if (capability == 0) {
      if (!suitsCpu())
        return std::nullopt;
      return std::get<0>(at::_scaled_dot_product_flash_attention_for_cpu(
          query, key, value, dropout, isCausal, additiveMask(), scale));
    }
    if (suitsFlash(capability))
      return std::get<0>(
          at::_scaled_dot_product_flash_attention(query, key, value, dropout, isCausal,
                                                  /*return_debug_mask=*/false, scale));
    if (!suitsEfficient(capability))
      return std::nullopt;
    std::optional<at::Tensor> bias = additiveMask();
    if (bias)
      bias = bias->expand({query.size(0), query.size(1), query.size(2), key.size(2)});
    return std::get<0>(at::_scaled_dot_product_efficient_attention(
        query, key, value, bias, at::GradMode::is_enabled(), dropout, isCausal, scale));
  }

  bool hasOneWidth() const { return query.size(3) == value.size(3); }

  bool suitsCpu() const {
    return hasOneWidth() && dropout == 0 && !(mask && mask->requires_grad());
  }

  bool suitsFlash(int capability) const {
    const int64_t width = query.size(3);
    // Backward has too little shared memory for wide heads, except on data-centre cards.
    const bool isSmallCard = (capability > kAmpere && capability < 90) || capability >= 120;
    const bool isTooWide = width > 256 || (isSmallCard && query.requires_grad() && width > 192 &&
                                           (width <= 224 || dropout > 0));
    return capability >= kAmpere && !mask && query.itemsize() == 2 && hasOneWidth() && !isTooWide &&
           (!isCausal || query.size(2) == key.size(2));
  }

  bool suitsEfficient(int capability) const {
    constexpr bool kTakesGroups = TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14;
    const bool isOld = capability < kAmpere;
    const int64_t ofFloat32 = isOld ? 1 : 4;
    const int64_t alignment = query.itemsize() == 2 ? 8 : ofFloat32;
    return query.itemsize() <= 4 && (!isOld || query.scalar_type() != at::kBFloat16) &&
           query.size(3) % alignment == 0 && value.size(3) % alignment == 0 &&
           (kTakesGroups || query.size(1) == key.size(1));
  }

  std::optional<at::Tensor> additiveMask() const {
    if (!mask || mask->scalar_type() != at::kBool)
      return mask;
    return at::zeros(mask->sizes(), query.options());
  }

  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  std::optional<at::Tensor> mask;
  double dropout;
  bool isCausal;
  std::optional<double> scale;
};

} // namespace gradplan
