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

} // namespace

void findSegments(const Graph& graph, Schedule& schedule) {
  schedule.segments.clear();
  walk(graph.backward, [&](const Op& op, Place place) {
    const auto* node = op.as<Node>();
    if (!node)
      return;
    bool reenters = false;
    std::optional<Microseconds> recomputeTime;
    for (const Op& inner : op.body) {
      reenters |= inner.as<Task>() != nullptr;
      if (const auto* recompute = inner.as<Recompute>())
        recomputeTime = recomputeTime.value_or(0) + recompute->duration;
    }
    if (!reenters && !recomputeTime)
      return;
    schedule.segments.push_back({
        .kind = reenters ? SegmentKind::Reentrant : SegmentKind::NonReentrant,
        .node = node->name,
        .forward = place.forward,
        .depth = place.depth,
        .recompute = recomputeTime.value_or(0),
        .parameters = parametersInside(op),
    });
  });
}

} // namespace gradplan
