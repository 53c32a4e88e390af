#include "passes/pricing.h"

#include "planner/cost/devices.h"
#include "planner/ir/error.h"

#include <llvm/ADT/MapVector.h>

namespace gradplan {
namespace {

/// Every time in a profiled graph is the start of some kernel, counted from that of another.
class Repricing {
public:
  Repricing(Profile& profile, KernelCost cost) : before_(profile.startTimes()) {
    for (Kernel& kernel : profile.kernels)
      kernel.duration = std::clamp<Microseconds>(cost(kernel), 1, kMaxTime);
    after_ = profile.startTimes();
  }

  Microseconds since(uint32_t kernel, Microseconds time) const {
    const size_t first = std::min<size_t>(kernel, before_.size() - 1);
    const auto found =
        std::lower_bound(before_.begin() + first, before_.end() - 1, before_[first] + time);
    return after_[found - before_.begin()] - after_[first];
  }

  void move(std::vector<Op>& ops, uint32_t origin) const {
    for (Op& op : ops) {
      const Microseconds start = since(origin, op.start);
      if (auto* recompute = std::get_if<Recompute>(&op.kind))
        recompute->duration = since(origin, op.start + recompute->duration) - start;
      op.start = start;
      move(op.body, origin);
    }
  }

private:
  std::vector<Microseconds> before_;
  std::vector<Microseconds> after_;
};

} // namespace

void price(Graph& graph, KernelCost cost) {
  if (!graph.profile)
    return;
  const Repricing repricing(*graph.profile, cost);
  for (Forward& forward : graph.forwards)
    forward.duration = repricing.since(forward.firstKernel, forward.duration);
  repricing.move(graph.backward, graph.profile->backwardAt);
  graph.duration = repricing.since(graph.profile->backwardAt, graph.duration);
}

void priceFor(Graph& graph, const Device& device) {
  if (!graph.profile)
    return;
  graph.profile->job.device = device;
  price(graph, [&](const Kernel& kernel) { return kernelTime(device, kernel); });

  constexpr llvm::StringLiteral kOpening = "Times are estimated from shapes";
  std::erase_if(graph.assumptions, [&](llvm::StringRef words) {
    return words.take_front(kOpening.size()) == kOpening;
  });
  const auto inTera = [](int64_t inMillisecond) {
    return static_cast<double>(inMillisecond) / 1e9;
  };
  graph.assumptions.push_back(
      compose("{0}, at {1:f1} TFLOP/s in half precision, {2:f1} in float32, and {3:f2} TB/s.",
              kOpening, inTera(device.rate(Arithmetic::Half)),
              inTera(device.rate(Arithmetic::Single)), inTera(device.bandwidth)));
}

void trainWith(Graph& graph, const Training& training) {
  if (!graph.profile)
    return;
  graph.profile->job.training = training;
  if (training.microBatches == 1)
    return;
  llvm::MapVector<ParameterId, Accumulate> carried;
  for (const Accumulate& earlier : graph.carried)
    carried.insert({earlier.parameter, earlier});
  walk(graph.backward, [&](const Op& op, Place) {
    if (const auto* accumulate = op.as<Accumulate>())
      carried.insert({accumulate->parameter, *accumulate});
  });
  const auto all = llvm::make_second_range(carried);
  graph.carried.assign(all.begin(), all.end());
}

} // namespace gradplan
