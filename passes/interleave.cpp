// Taking the chains side by side, layer by layer, completes shared gradients from the start of
// backward, which gives the link all of it to work in.

#include "passes/passes.h"
#include "planner/schedule/cost_model.h"

namespace gradplan {
namespace {

/// The ranks must meet when backward begins, so a saving below this share of it is not worth
/// having.
constexpr int64_t kRequiredPercent = 2;

} // namespace

void interleaveChains(const PlanOptions& /*options*/, Schedule& schedule) {
  if (!schedule.chains)
    return;
  schedule.buckets.clear();
  schedule.chains->interleaved = false;
  const Microseconds inTurn = unavoidableTime(schedule);
  schedule.chains->interleaved = true;
  const Link link = schedule.link.value_or(Link());
  const Microseconds needed = link.latency + (schedule.duration * kRequiredPercent / 100);
  schedule.chains->interleaved = inTurn - unavoidableTime(schedule) > needed;
}

} // namespace gradplan
