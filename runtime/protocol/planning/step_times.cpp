#include "runtime/protocol/planning/step_times.h"

namespace gradplan {
namespace {

constexpr size_t kStepsLeftToRun = 2;
constexpr Microseconds kNoReading = -1;

using Reading = llvm::function_ref<std::optional<Microseconds>(const TimedStep&, const Stopwatch&)>;

std::optional<Microseconds> forwardTime(const TimedStep& step, const Stopwatch& /*backward*/) {
  Microseconds total = 0;
  for (const auto& forward : step.forwards)
    total += forward->read().value_or(0);
  return total;
}

Microseconds quantile(llvm::ArrayRef<const TimedStep*> steps, size_t percent, Reading read) {
  std::vector<Microseconds> times;
  for (const TimedStep* step : steps) {
    if (const auto time = step->backward ? read(*step, *step->backward) : std::nullopt)
      times.push_back(*time);
  }
  std::ranges::sort(times);
  return times.empty() ? kNoReading : times[(times.size() - 1) * percent / 100];
}

} // namespace

StepTimes agreeOnTimes(const Transport& transport, llvm::ArrayRef<TimedStep> steps,
                       llvm::ArrayRef<ParameterId> completions) {
  // The latest goes first, so that the host waits at most once.
  std::vector<const TimedStep*> counted;
  for (size_t i = steps.size(); i-- > 0;) {
    const Stopwatch* backward = steps[i].backward.get();
    if (backward && (i + kStepsLeftToRun < steps.size() || backward->isReady()))
      counted.push_back(&steps[i]);
  }
  // Planning and checksums hold the host back before most of the first steps. A device then waits
  // for the launches of their forwards, so those are often slower than a steady one.
  Words times{quantile(counted, 50, [](auto&, auto& backward) { return backward.read(); }),
              quantile(counted, 25, forwardTime)};
  for (const ParameterId id : completions)
    times.push_back(
        quantile(counted, 50, [&](auto&, auto& backward) { return backward.readLap(id); }));

  times = transport.maxOverRanks(std::move(times));
  StepTimes slowest{.forward = std::max<Microseconds>(times[1], 0),
                    .backward = std::max<Microseconds>(times[0], 0)};
  for (size_t i = 0; i < completions.size(); ++i) {
    if (times[i + 2] != kNoReading)
      slowest.completions.emplace_back(completions[i], times[i + 2]);
  }
  return slowest;
}

} // namespace gradplan
