// Backward shows that a parameter got no gradient. How the forwards read it shows why, and
// shows the checkpoints that lose part of a gradient.

#include "passes/passes.h"

#include <llvm/ADT/BitVector.h>

#include <set>

namespace gradplan {
namespace {

std::vector<UnusedCause> likeliestCauses(const Graph& graph) {
  std::vector causes(graph.parameters.size(),
                     graph.forwards.empty() ? UnusedCause::Unknown : UnusedCause::Unread);
  const auto blame = [&](llvm::ArrayRef<ParameterId> reads, UnusedCause cause) {
    for (const ParameterId id : reads)
      causes[id] = std::max(causes[id], cause);
  };
  for (const Forward& forward : graph.forwards) {
    blame(forward.noGradReads, UnusedCause::NoGrad);
    blame(forward.reads, UnusedCause::DeadEnd);
    for (const Call& call : forward.calls)
      blame(call.reads, call.detached ? UnusedCause::DetachedSegment : UnusedCause::DeadEnd);
  }
  return causes;
}

} // namespace

void findUnused(const Graph& graph, Findings& findings) {
  llvm::BitVector reached(graph.parameters.size());
  for (const Accumulate& carried : graph.carried)
    reached.set(carried.parameter);
  walk(graph.backward, [&](const Op& op, Place) {
    if (const auto* accumulate = op.as<Accumulate>())
      reached.set(accumulate->parameter);
  });

  const std::vector<UnusedCause> causes = likeliestCauses(graph);
  findings.unused.clear();
  for (ParameterId id = 0; id < graph.parameters.size(); ++id) {
    if (!graph.parameters[id].frozen && !reached.test(id))
      findings.unused.push_back({id, causes[id]});
  }

  std::set<ParameterId> leaks;
  for (const Forward& forward : graph.forwards) {
    for (const Call& call : llvm::make_filter_range(forward.calls, std::mem_fn(&Call::leaks)))
      leaks.insert(call.reads.begin(), call.reads.end());
  }
  findings.leaks.assign(leaks.begin(), leaks.end());
}

} // namespace gradplan
