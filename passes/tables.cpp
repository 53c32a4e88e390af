// An embedding lookup adds to a few rows of its table, at the very end of backward. A tied table
// also has dense uses, usually at the very start.

#include "passes/passes.h"

#include <llvm/ADT/DenseSet.h>

#include <map>

namespace gradplan {

void findTables(const Graph& graph, Findings& findings) {
  std::map<ParameterId, Table> uses;
  // The runtime takes the dense part from the nodes of the outermost task, and can see no others.
  llvm::DenseSet<ParameterId> unfit;
  uint32_t collectives = 0;
  ParameterIds justFed;
  walk(graph.backward, [&](const Op& op, Place place) {
    // A node's outputs exist by the time that the next one starts.
    if (place.depth == 0 && (op.as<Node>() || op.as<Accumulate>())) {
      for (const ParameterId id : std::exchange(justFed, {})) {
        uses[id].denseAt = op.start;
        uses[id].denseAfter = collectives;
      }
    }
    collectives += op.as<Collective>() ? 1 : 0;
    if (const auto* accumulate = op.as<Accumulate>();
        accumulate && (accumulate->sparse || place.depth > 0))
      unfit.insert(accumulate->parameter);
    const auto* node = op.as<Node>();
    if (!node)
      return;
    for (const ParameterId id : node->feeds) {
      uses[id].lookups =
          std::min<uint64_t>(uint64_t{uses[id].lookups} + node->rows.value_or(0), INT32_MAX);
      if (!node->rows) {
        uses[id].denseUses += 1;
        justFed.push_back(id);
      }
    }
  });

  findings.tables.clear();
  for (auto& [id, table] : uses) {
    table.parameter = id;
    if (table.lookups > 0 && !unfit.contains(id) && graph.parameters[id].shape.size() == 2 &&
        graph.parameters[id].elements() > 0)
      findings.tables.push_back(table);
  }
}

} // namespace gradplan
