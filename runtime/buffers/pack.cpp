#include "runtime/buffers/pack.h"

#include <ATen/ScalarOps.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/_foreach_mul.h>
#include <ATen/ops/_foreach_zero.h>
#include <ATen/ops/mul.h>

namespace gradplan {
namespace {

/// Below these, calling an operator for one tensor costs far more than a second pass over it does.
constexpr size_t kSmallOnCpu = 16 << 10;
constexpr size_t kSmallOnDevice = 64 << 10;

/// A device copies a whole list in a few kernels.
void copyAll(at::TensorList targets, at::TensorList sources) {
  if (!targets.empty())
    at::_foreach_copy_(targets, sources);
}

} // namespace

bool hasSameLayout(const at::Tensor& plain, const at::Tensor& other) {
  return other.key_set() == plain.key_set() && other.dtype() == plain.dtype() &&
         other.sizes() == plain.sizes() && other.strides() == plain.strides();
}

// No multi-tensor operator scales as it copies. So each large tensor gets a kernel that does, and
// the small ones are copied together and then scaled together.
void packScaled(const at::Tensor& flat, at::TensorList views, at::TensorList sources,
                double scale) {
  const at::AutoDispatchBelowADInplaceOrView untracked;
  const at::Tensor factor = at::native::wrapped_scalar_tensor(scale);
  // A CPU has no multi-tensor kernels, so there it is all of the tensors or none.
  const bool allAreSmall = flat.is_cpu() && flat.nbytes() < kSmallOnCpu * views.size();
  std::vector<at::Tensor> missing;
  std::vector<at::Tensor> smallViews;
  std::vector<at::Tensor> smallSources;
  for (size_t i = 0; i < views.size(); ++i) {
    at::Tensor view = views[i];
    if (!sources[i].defined()) {
      missing.push_back(std::move(view));
    } else if (flat.is_cpu() ? allAreSmall : view.nbytes() < kSmallOnDevice) {
      smallViews.push_back(std::move(view));
      smallSources.push_back(sources[i]);
    } else {
      at::mul_out(view, sources[i], factor);
    }
  }
  if (!missing.empty())
    at::_foreach_zero_(missing);
  if (smallViews.empty())
    return;
  copyAll(smallViews, smallSources);
  if (allAreSmall)
    flat.mul_(factor);
  else
    at::_foreach_mul_(smallViews, scale);
}

void unpack(at::TensorList targets, at::TensorList views) {
  const at::AutoDispatchBelowADInplaceOrView untracked;
  copyAll(targets, views);
  for (const at::Tensor& target : targets)
    target.unsafeGetTensorImpl()->bump_version();
}

} // namespace gradplan
