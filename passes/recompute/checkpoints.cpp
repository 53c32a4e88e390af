// The step was traced with every saved tensor evicted. This starts from keeping all of them, goes
// through the step, and evicts where the memory is over the budget, as a live run does.

#include "passes/passes.h"
#include "passes/recompute/evictions.h"
#include "planner/cost/cost_model.h"
#include "planner/cost/eviction_sweep.h"
#include "planner/cost/memory_model.h"

namespace gradplan {
namespace {

/// A trace that was made with no budget has no tapes. Its segments are kept or recomputed whole.
std::optional<CheckpointReason> obstacleIn(const Segment& segment, bool hasTapes) {
  if (segment.hasCollectives)
    return CheckpointReason::Collectives;
  if (segment.recording)
    return std::nullopt;
  if (segment.kind == SegmentKind::Reentrant && segment.node != "CheckpointFunctionBackward" &&
      !llvm::StringRef(segment.node).contains("gradplan::Checkpoint"))
    return CheckpointReason::Foreign;
  if (segment.depth > 0 || (hasTapes && segment.kind == SegmentKind::NonReentrant))
    return CheckpointReason::Nested;
  return hasTapes ? std::optional(CheckpointReason::Custom) : std::nullopt;
}

std::vector<EvictionSweep::Holder> evictWithin(int64_t limit, EvictionSweep sweep,
                                               const JobPrediction& frugal) {
  for (const MemoryPoint& point : frugal.curve)
    sweep.advance(point.at, limit - point.parts.total());
  return std::move(sweep.holders);
}

} // namespace

void cutTapes(const Graph& graph, Findings& findings) {
  if (!graph.profile)
    return;
  const Profile& profile = *graph.profile;
  const std::vector<Microseconds> times = profile.startTimes();
  std::vector<std::vector<Eviction>> evictions(profile.tapes.size());
  llvm::transform(profile.tapes, evictions.begin(), planEvictions);
  for (const Replay& replay : profile.replays) {
    const Microseconds at = times[replay.replayedAt] - times[profile.backwardAt];
    const auto next =
        llvm::partition_point(findings.segments, [&](const Segment& s) { return s.at <= at; });
    if (next == findings.segments.begin() || std::prev(next)->recording)
      continue;
    Segment& segment = *std::prev(next);
    segment.module = replay.module;
    segment.recording = {times[replay.recordedAt], evictions[replay.tape],
                         profile.tapes[replay.tape].obstacles};
  }
}

void chooseCheckpoints(const Findings& findings, const PlanOptions& options, Program& program) {
  program.budget.reset();
  if (!options.memoryBudget || !findings.memory)
    return;
  const JobPrediction frugal =
      predictJob({findings, program}, *findings.memory, predictStep(findings, program));
  BudgetPlan plan{.bytes = *options.memoryBudget,
                  .least = std::min(frugal.peak.parts.total(), kMaxBytes)};
  const bool hasTapes =
      llvm::any_of(findings.segments, [](const Segment& s) { return s.recording.has_value(); });
  for (uint32_t i = 0; i < findings.segments.size(); ++i)
    plan.choices.push_back(
        {obstacleIn(findings.segments[i], hasTapes).value_or(CheckpointReason::NoRoom), i});

  EvictionSweep sweep(findings, *findings.memory);
  std::erase_if(sweep.holders, [&](const EvictionSweep::Holder& holder) {
    return plan.choices[holder.segment].reason != CheckpointReason::NoRoom;
  });
  const auto withinBudget = evictWithin(usablePartOf(plan.bytes), sweep, frugal);
  const auto withinLeast = evictWithin(plan.least, sweep, frugal);
  for (const auto& [holder, atLeast] : llvm::zip(withinBudget, withinLeast)) {
    CheckpointChoice& choice = plan.choices[holder.segment];
    choice.reason = reasonAfter(holder.evictions, holder.taken);
    if (choice.reason == CheckpointReason::Fits && atLeast.taken == 0)
      choice.reason = CheckpointReason::Free;
    if (choice.reason == CheckpointReason::Partly)
      choice.evictions = holder.taken;
  }
  program.budget = std::move(plan);
}

} // namespace gradplan
