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

void findSegments(const Graph& graph, Findings& findings) {
  findings.segments.clear();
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
      if (inner.as<Task>())
        segment.kind = SegmentKind::Reentrant;
      if (const auto* recompute = inner.as<Recompute>()) {
        segment.recompute = std::min(segment.recompute + recompute->duration, kMaxTime);
        segment.savedBytes = std::min(segment.savedBytes + recompute->savedBytes, kMaxSegmentBytes);
      }
    }
    if (!isSegment)
      return;
    segment.parameters = parametersInside(op);
    findings.segments.push_back(std::move(segment));
  });
}

} // namespace gradplan
