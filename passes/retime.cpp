// A traced round pays for warming up and for the tracer. Later rounds show how long a step really
// takes, though not when each gradient completes, so the traced timeline is stretched to fit.

#include "passes/passes.h"
#include "planner/schedule/cost_model.h"

#include <cmath>

namespace gradplan {
namespace {

void stretchBackward(Microseconds duration, Schedule& schedule) {
  const double factor = static_cast<double>(duration) /
                        static_cast<double>(std::max<Microseconds>(schedule.duration, 1));
  const auto stretch = [&](Microseconds& time) {
    time = std::llround(std::min(static_cast<double>(time) * factor, double{kMaxTime}));
  };
  schedule.duration = duration;
  for (Segment& segment : schedule.segments) {
    stretch(segment.at);
    stretch(segment.recompute);
  }
  for (Completion& completion : schedule.completions)
    stretch(completion.at);
  for (Table& table : schedule.tables)
    stretch(table.denseAt);
  if (auto& chains = schedule.chains) {
    stretch(chains->firstAt);
    stretch(chains->lastAt);
    if (chains->firstAt >= chains->lastAt || chains->lastAt >= duration)
      chains.reset();
  }
}

} // namespace

Schedule retime(const Schedule& followed, const StepTimes& measured) {
  const Microseconds slowed = std::min(measured.backward, kMaxTime);
  Schedule schedule = followed;
  stretchBackward(slowed, schedule);
  // A schedule's times are those with no communication. One slow probe must not claim all of them.
  const Microseconds alone = slowed - std::min(predictSlowdown(schedule), slowed / 2);
  schedule = followed;
  stretchBackward(alone, schedule);
  schedule.forwardDuration = std::min(measured.forward, kMaxTime);
  return schedule;
}

} // namespace gradplan
