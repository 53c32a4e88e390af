// A reentrant segment is a node that runs a nested task. A non-reentrant one is a node that only
// recomputes: the first node to need a saved tensor runs the segment's forward again.

#include "passes/passes.h"

#include <set>

namespace gradplan {
namespace {

ParameterIds parametersInside(const Op& node) {
  std::set<ParameterId> ids;
  walk(node.body, [&](const Op& op, Place) {
    if (const auto* recompute = op.as<Recompute>())
      ids.insert(recompute->reads.begin(), recompute->reads.end());
    else if (const auto* accumulate = op.as<Accumulate>())
      ids.insert(accumulate->parameter);
  });
  return {ids.begin(), ids.end()};
}

/// A profile knows the module of each kernel, and so of those that read no parameter.
llvm::StringRef recomputedModule(const Profile& profile, llvm::ArrayRef<Microseconds> times,
                                 Microseconds start, Microseconds duration) {
  const Microseconds from = times[profile.backwardAt] + start;
  std::optional<llvm::StringRef> common;
  for (size_t i = llvm::lower_bound(times, from) - times.begin();
       i < profile.kernels.size() && times[i] < from + duration; ++i) {
    if (const Site& site = profile.kernels[i].site; site.stage == Stage::Recompute)
      common = commonModule(common.value_or(site.module), site.module);
  }
  return common.value_or("");
}

} // namespace

void findSegments(const Graph& graph, Findings& findings) {
  findings.segments.clear();
  const Profile none;
  const Profile& profile = graph.profile ? *graph.profile : none;
  const std::vector<Microseconds> times = profile.startTimes();
  walk(graph.backward, [&](const Op& op, Place place) {
    const auto* node = op.as<Node>();
    if (!node)
      return;
    Segment segment{.kind = SegmentKind::NonReentrant,
                    .node = node->name,
                    .forward = place.forward,
                    .depth = place.depth,
                    .at = op.start};
    bool isSegment = false;
    for (const Op& inner : op.body) {
      isSegment |= inner.as<Task>() || inner.as<Recompute>();
      segment.hasCollectives |= inner.as<Collective>() != nullptr;
      if (inner.as<Task>())
        segment.kind = SegmentKind::Reentrant;
      if (const auto* recompute = inner.as<Recompute>()) {
        segment.recompute = std::min(segment.recompute + recompute->duration, kMaxTime);
        segment.savedBytes = std::min(segment.savedBytes + recompute->savedBytes, kMaxSegmentBytes);
        segment.changesState |= recompute->changesState;
        segment.module = recomputedModule(profile, times, inner.start, recompute->duration);
        if (segment.module.empty())
          segment.module = recompute->module;
      }
    }
    if (!isSegment)
      return;
    segment.parameters = parametersInside(op);
    findings.segments.push_back(std::move(segment));
  });
}

} // namespace gradplan
