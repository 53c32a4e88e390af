// A segment that keeps its activations adds them to the step's memory from its forward until
// backward reaches it. Those spans lie one inside the other, so each moment limits only a prefix of
// the segments.

#include "passes/knapsack.h"
#include "passes/passes.h"
#include "planner/cost/cost_model.h"
#include "planner/cost/memory_model.h"

namespace gradplan {
namespace {

std::optional<CheckpointReason> obstacleIn(const Segment& segment) {
  if (segment.depth > 0)
    return CheckpointReason::Nested;
  if (segment.hasCollectives)
    return CheckpointReason::Collectives;
  if (segment.changesState)
    return CheckpointReason::ChangesState;
  // The runtime steers torch's checkpoints and ours. A library's own has a node of its own.
  if (segment.kind == SegmentKind::Reentrant && segment.node != "CheckpointFunctionBackward" &&
      !llvm::StringRef(segment.node).contains("gradplan::Checkpoint"))
    return CheckpointReason::Foreign;
  return std::nullopt;
}

std::vector<bool> chooseWithin(int64_t budget, const Findings& findings, llvm::ArrayRef<Span> spans,
                               const JobPrediction& frugal) {
  std::vector<Candidate> candidates;
  for (const Span& span : spans) {
    const Segment& segment = findings.segments[span.segment];
    candidates.push_back({.bytes = segment.savedBytes,
                          .time = obstacleIn(segment) ? 0 : segment.recompute,
                          .room = budget});
  }
  for (const MemoryPoint& point : frugal.curve) {
    const size_t latest = llvm::count_if(spans, [&](auto& span) { return span.holds(point.at); });
    if (latest > 0)
      candidates[latest - 1].room =
          std::min(candidates[latest - 1].room, budget - point.parts.total());
  }
  return chooseToKeep(candidates);
}

} // namespace

void chooseCheckpoints(const Findings& findings, const PlanOptions& options, Program& program) {
  program.budget.reset();
  if (!options.memoryBudget || !findings.memory)
    return;
  const JobPrediction frugal =
      predictJob({findings, program}, *findings.memory, predictStep(findings, program));
  BudgetPlan plan{.bytes = *options.memoryBudget,
                  .least = std::min(frugal.peak.parts.total(), kMaxBytes)};
  for (uint32_t i = 0; i < findings.segments.size(); ++i)
    plan.choices.push_back(
        {obstacleIn(findings.segments[i]).value_or(CheckpointReason::NoRoom), i});

  const std::vector<Span> spans = spansOfSegments(findings, *findings.memory);
  const std::vector<bool> fits = chooseWithin(plan.bytes, findings, spans, frugal);
  const std::vector<bool> isFree = chooseWithin(plan.least, findings, spans, frugal);
  for (size_t i = 0; i < spans.size(); ++i) {
    if (fits[i])
      plan.choices[spans[i].segment].reason =
          isFree[i] ? CheckpointReason::Free : CheckpointReason::Fits;
  }
  program.budget = std::move(plan);
}

} // namespace gradplan
