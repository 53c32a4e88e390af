#include "runtime/buffers/plain_means.h"

#include "planner/trace/model.h"
#include "runtime/device/streams.h"

#include <ATen/ATen.h>
#include <ATen/Dispatch.h>

namespace gradplan {
namespace {

/// Bounds the device memory of a comparison.
constexpr int64_t kSliceElements = int64_t{1} << 22;

at::Tensor flatOnHost(const at::Tensor& dense) {
  const at::Tensor copy = dense.detach().to(at::kCPU, dense.scalar_type(), /*non_blocking=*/false,
                                            /*copy=*/true, at::MemoryFormat::Contiguous);
  return (copy.is_complex() ? at::view_as_real(copy) : copy).flatten();
}

struct Precision {
  double epsilon;
  /// The gap between the numbers next to 0.
  double smallest;
  double largest;
};

Precision precisionOf(at::ScalarType type) {
  return AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, type, "precisionOf", [] {
    using Limits = std::numeric_limits<scalar_t>;
    return Precision{static_cast<double>(Limits::epsilon()),
                     static_cast<double>(Limits::denorm_min()), static_cast<double>(Limits::max())};
  });
}

} // namespace

void PlainMeans::keepPart(ParameterId id) {
  Gradient& gradient = buffers_.gradient(id);
  if (!gradient.value().defined())
    return;
  if (!gradient.parameter().is_cpu()) {
    const c10::Stream reading = currentStream(gradient.parameter().device());
    waitForStream(reading, gradient.handTo(reading).value_or(reading));
  }
  parts_[id].push_back(flatOnHost(gradient.denseValue()));
}

void PlainMeans::beforeLaunch(const ParameterIds& ids) {
  for (const ParameterId id : ids) {
    if (buffers_.settings.gradientsAsViews && buffers_.gradients()[id].canMove())
      keepPart(id);
  }
}

void PlainMeans::afterLaunch(const ParameterIds& ids) {
  for (const ParameterId id : ids) {
    if (!buffers_.gradients()[id].isInBucket())
      parts_.erase(id);
  }
}

void PlainMeans::keepLocalValues() {
  for (ParameterId id = 0; id < buffers_.gradients().size(); ++id)
    keepPart(id);
}

// Each rank's term and each addition may round once, by a part of the terms' size and not the
// sum's.
double PlainMeans::errorOf(ParameterId id) const {
  const Gradient& gradient = buffers_.gradients()[id];
  const at::Tensor& parameter = gradient.parameter();
  const at::ScalarType own = c10::toRealValueType(gradientType(parameter));
  const at::ScalarType wire = buffers_.settings.wireType.value_or(own);
  const Precision precision = precisionOf(elementSize(wire) < elementSize(own) ? wire : own);
  const auto wide = at::dtype(own == at::kDouble ? at::kDouble : at::kFloat);
  const double roundings = 2.0 + buffers_.channel->size();

  const at::Tensor value = gradient.denseValue();
  const at::Tensor result = value.defined() ? flatOnHost(value) : at::Tensor();
  const std::vector<at::Tensor> parts = parts_.lookup(id);
  const int64_t elements = parameter.numel() * (parameter.is_complex() ? 2 : 1);
  double largest = 0;
  for (int64_t start = 0; start < elements; start += kSliceElements) {
    const int64_t length = std::min(kSliceElements, elements - start);
    const auto sliceOf = [&](const at::Tensor& flat) {
      return flat.narrow(0, start, length).to(wide.device(parameter.device()));
    };
    const at::Tensor sums = at::zeros({2, length}, wide.device(parameter.device()));
    for (const at::Tensor& part : parts) {
      const at::Tensor term = sliceOf(part) / buffers_.channel->nominalSize();
      sums.add_(at::stack({term, term.abs()}));
    }
    buffers_.channel->wait(buffers_.channel->reduce(sums));

    const at::Tensor error = (result.defined() ? sums[0] - sliceOf(result) : sums[0]).abs();
    const at::Tensor allowed = ((sums[1] * precision.epsilon) + precision.smallest) * roundings;
    // Where the terms are NaN or overflow, as under a loss scale, any result is right.
    const at::Tensor isWrong = (sums[1] < precision.largest) & ~(error <= allowed);
    const at::Tensor wrong = at::where(isWrong, error.nan_to_num(precision.largest), 0);
    largest = std::max(largest, wrong.max().item<double>());
  }
  return largest;
}

} // namespace gradplan
