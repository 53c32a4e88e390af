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
class KernelModules {
public:
  explicit KernelModules(const Profile& profile)
      : profile_(profile), times_(profile.startTimes()) {}

  llvm::StringRef around(Microseconds start, Microseconds duration) const {
    const Microseconds from = times_[profile_.backwardAt] + start;
    std::optional<llvm::StringRef> common;
    for (size_t i = llvm::lower_bound(times_, from) - times_.begin();
         i < profile_.kernels.size() && times_[i] < from + duration; ++i) {
      if (const Site& site = profile_.kernels[i].site; site.stage == Stage::Recompute)
        common = commonModule(common.value_or(site.module), site.module);
    }
    return common.value_or("");
  }

private:
  const Profile& profile_;
  std::vector<Microseconds> times_;
};

} // namespace

void findSegments(const Graph& graph, Findings& findings) {
  findings.segments.clear();
  const auto modules = graph.profile ? std::optional(KernelModules(*graph.profile)) : std::nullopt;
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
        segment.module = modules ? modules->around(inner.start, recompute->duration).str() : "";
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
