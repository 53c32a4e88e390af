#include "runtime/memory/extrapolation.h"

#include <llvm/ADT/STLExtras.h>

namespace gradplan {
namespace {

constexpr size_t kMostSamples = 32;
/// A sample that the others bound this closely would add little.
constexpr double kCloseEnough = 1.25;

std::optional<double> growth(const Shapes& from, const Shapes& to) {
  if (!std::ranges::equal(from, to, {}, std::ranges::size, std::ranges::size))
    return std::nullopt;
  double most = 1;
  for (const auto& [before, after] : llvm::zip(from, to)) {
    double factor = 1;
    for (const auto [was, is] : llvm::zip(before, after)) {
      if (is > was)
        factor *= static_cast<double>(is) / static_cast<double>(std::max<int64_t>(was, 1));
    }
    most = std::max(most, factor * factor);
  }
  return most;
}

} // namespace

Shapes shapesOf(at::TensorList tensors) {
  Shapes shapes;
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.is_nested())
      shapes.emplace_back(tensor.sizes());
  }
  return shapes;
}

void Extrapolation::note(const Shapes& shapes, double amount) {
  // Memory can depend on values too, as under routing, and a sample may then prove too low.
  for (auto& [earlier, itsAmount] : samples_) {
    if (const std::optional<double> factor = growth(earlier, shapes))
      itsAmount = std::max(itsAmount, amount / *factor);
  }
  // Only larger shapes stand in for these. Scaling up would also scale what is fixed, such as
  // cuBLAS's workspace.
  if (llvm::any_of(samples_, [&](const auto& sample) {
        return growth(sample.first, shapes) == 1 && sample.second <= kCloseEnough * amount;
      }))
    return;
  if (samples_.size() == kMostSamples)
    samples_.erase(samples_.begin());
  samples_.emplace_back(shapes, amount);
}

std::optional<double> Extrapolation::bound(const Shapes& shapes) const {
  std::optional<double> least;
  for (const auto& [earlier, amount] : samples_) {
    if (const std::optional<double> factor = growth(earlier, shapes))
      least = std::min(least.value_or(amount * *factor), amount * *factor);
  }
  return least;
}

} // namespace gradplan
