// The step was traced with every saved tensor evicted. This starts from keeping all of them, goes
// through the step, and evicts where the memory is over the budget, as a live run does.

#include "passes/passes.h"
#include "passes/recompute/evictions.h"
#include "planner/cost/cost_model.h"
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

/// How many evictions each span takes.
std::vector<uint32_t> evictWithin(int64_t limit, const Findings& findings,
                                  llvm::ArrayRef<Span> spans, const JobPrediction& frugal) {
  std::vector<std::vector<Eviction>> evictions;
  for (const Span& span : spans)
    evictions.push_back(evictionsOf(findings.segments[span.segment]));
  std::vector<uint32_t> taken(spans.size());
  for (const MemoryPoint& point : frugal.curve) {
    EvictionQueue queue;
    const auto offer = [&](size_t i) {
      if (taken[i] < evictions[i].size())
        queue.emplace(priceOf(evictions[i][taken[i]]), i);
    };
    int64_t excess = point.parts.total() - limit;
    for (size_t i = 0; i < spans.size(); ++i) {
      if (!spans[i].holds(point.at))
        continue;
      offer(i);
      for (const Eviction& kept : llvm::drop_begin(evictions[i], taken[i]))
        excess = std::min(excess + kept.bytes, 8 * kMaxBytes);
    }
    while (excess > 0 && !queue.empty()) {
      const size_t i = queue.extract(queue.begin()).value().second;
      excess -= evictions[i][taken[i]++].bytes;
      offer(i);
    }
  }
  return taken;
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

  std::vector<Span> spans = spansOfSegments(findings, *findings.memory);
  std::erase_if(spans, [&](const Span& span) {
    return plan.choices[span.segment].reason != CheckpointReason::NoRoom;
  });
  const std::vector<uint32_t> taken =
      evictWithin(usablePartOf(plan.bytes), findings, spans, frugal);
  const std::vector<uint32_t> takenAtLeast = evictWithin(plan.least, findings, spans, frugal);
  for (size_t i = 0; i < spans.size(); ++i) {
    CheckpointChoice& choice = plan.choices[spans[i].segment];
    choice.reason = reasonAfter(evictionsOf(findings.segments[choice.segment]), taken[i]);
    if (choice.reason == CheckpointReason::Fits && takenAtLeast[i] == 0)
      choice.reason = CheckpointReason::Free;
    if (choice.reason == CheckpointReason::Partly)
      choice.evictions = taken[i];
  }
  program.budget = std::move(plan);
}

} // namespace gradplan
