// A gradient is complete at its last contribution, however deep that is. Stock DDP takes the first.

#include "passes/passes.h"

#include <llvm/ADT/DenseSet.h>

namespace gradplan {

void findCompletion(const Graph& graph, Findings& findings) {
  std::vector<Completion> completions(graph.parameters.size());
  ParameterIds landings;
  for (const Accumulate& carried : graph.carried) {
    completions[carried.parameter] = {.parameter = carried.parameter, .sparse = carried.sparse};
    landings.push_back(carried.parameter);
  }

  uint32_t collectives = 0;
  walk(graph.backward, [&](const Op& op, Place) {
    collectives += op.as<Collective>() ? 1 : 0;
    const auto* accumulate = op.as<Accumulate>();
    if (!accumulate)
      return;
    Completion& completion = completions[accumulate->parameter];
    const bool sparseSoFar = completion.contributions == 0 || completion.sparse;
    completion = {.parameter = accumulate->parameter,
                  .contributions = completion.contributions + 1,
                  .at = std::max(completion.at, op.start),
                  .after = collectives,
                  .sparse = sparseSoFar && accumulate->sparse};
    landings.push_back(accumulate->parameter);
  });

  // Listed by last landing, which orders even those that the clock cannot tell apart.
  findings.completions.clear();
  llvm::DenseSet<ParameterId> listed;
  for (const ParameterId id : llvm::reverse(landings)) {
    if (listed.insert(id).second)
      findings.completions.push_back(completions[id]);
  }
  std::ranges::reverse(findings.completions);
  findings.duration = std::max(findings.duration, graph.duration);
  findings.collectives = collectives;
  findings.forwardDuration = 0;
  for (const Forward& forward : graph.forwards)
    findings.forwardDuration = std::min(findings.forwardDuration + forward.duration, kMaxTime);
}

} // namespace gradplan
