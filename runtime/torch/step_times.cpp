#include "runtime/torch/step_times.h"

#include "planner/trace/clock.h"
#include "planner/trace/engine.h"
#include "runtime/torch/channel.h"

#include <cmath>

namespace gradplan {
namespace {

Microseconds median(std::vector<Microseconds> times) {
  std::ranges::sort(times);
  return times.empty() ? 0 : times[(times.size() - 1) / 2];
}

} // namespace

Stopwatch::Mark Stopwatch::mark() const {
  if (!device_.is_cuda())
    return {wallClock(), nullptr};
  auto event = std::make_shared<c10::Event>(device_.type(), engine::timingFlag());
  event->record(c10::impl::VirtualGuardImpl(device_.type()).getStream(device_));
  return {wallClock(), std::move(event)};
}

std::optional<Microseconds> Stopwatch::read() const {
  if (!end_)
    return std::nullopt;
  if (device_.is_cpu())
    return end_->onHost - start_.onHost;
  if (!start_.onDevice || !start_.onDevice->query() || !end_->onDevice->query())
    return std::nullopt;
  return std::max<Microseconds>(std::llround(1000 * start_.onDevice->elapsedTime(*end_->onDevice)),
                                0);
}

StepTimes agreeOnTimes(const Channel& channel, llvm::ArrayRef<TimedStep> steps) {
  std::vector<Microseconds> forwards;
  std::vector<Microseconds> backwards;
  for (const TimedStep& step : steps) {
    const auto backward = step.backward ? step.backward->read() : std::nullopt;
    if (!backward)
      continue;
    backwards.push_back(*backward);
    forwards.push_back(0);
    for (const Stopwatch& forward : step.forwards)
      forwards.back() += forward.read().value_or(0);
  }
  StepTimes slowest;
  for (const auto& rank : channel.gatherNumbers({median(forwards), median(backwards)}))
    slowest = {std::max(slowest.forward, rank[0]), std::max(slowest.backward, rank[1])};
  return slowest;
}

} // namespace gradplan
