#include "runtime/torch/pack.h"

#include <ATen/ScalarOps.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/_foreach_zero.h>
#include <ATen/ops/mul.h>

#include <cstring>

namespace gradplan {
namespace {

/// Below this, calling an operator costs a CPU more than a second pass over the memory does.
constexpr size_t kSmallBytes = 16 << 10;

/// A device copies a whole list in a few kernels.
void copyAll(at::TensorList views, at::TensorList sources) {
  std::vector<at::Tensor> missing;
  std::vector<at::Tensor> to;
  std::vector<at::Tensor> from;
  for (size_t i = 0; i < views.size(); ++i) {
    const at::Tensor& view = views[i];
    if (!sources[i].defined()) {
      missing.push_back(view);
    } else if (!view.is_cpu() || !hasSameLayout(view, sources[i])) {
      to.push_back(view);
      from.push_back(sources[i]);
    } else if (view.numel() > 0) {
      std::memmove(view.mutable_data_ptr(), sources[i].const_data_ptr(), view.nbytes());
    }
  }
  if (!missing.empty())
    at::_foreach_zero_(missing);
  if (!to.empty())
    at::_foreach_copy_(to, from);
}

} // namespace

bool hasSameLayout(const at::Tensor& plain, const at::Tensor& other) {
  return other.key_set() == plain.key_set() && other.dtype() == plain.dtype() &&
         other.sizes() == plain.sizes() && other.strides() == plain.strides();
}

void packScaled(const at::Tensor& flat, at::TensorList views, at::TensorList sources,
                double scale) {
  const at::AutoDispatchBelowADInplaceOrView untracked;
  const at::Tensor factor = at::native::wrapped_scalar_tensor(scale);
  if (!flat.is_cpu() || flat.nbytes() < kSmallBytes * views.size()) {
    copyAll(views, sources);
    flat.mul_(factor);
    return;
  }
  for (size_t i = 0; i < views.size(); ++i) {
    at::Tensor view = views[i];
    sources[i].defined() ? at::mul_out(view, sources[i], factor) : view.zero_();
  }
}

} // namespace gradplan
