// Each edge from a node to a parameter is one use. Uses within one task sum into one contribution;
// uses in different tasks are what stock DDP reports as "marked ready twice".

#include "passes/passes.h"

#include <map>

namespace gradplan {

void findSharing(const Graph& graph, Findings& findings) {
  using UsesByForward = std::map<std::optional<uint32_t>, uint32_t>;
  std::map<ParameterId, UsesByForward> uses;
  walk(graph.backward, [&](const Op& op, Place place) {
    if (const auto* node = op.as<Node>()) {
      for (const ParameterId id : node->feeds)
        ++uses[id][place.forward];
    }
  });

  findings.shared.clear();
  for (const auto& [id, byForward] : uses) {
    const size_t holders = 1 + graph.parameters[id].aliases.size();
    Sharing sharing{.parameter = id, .tied = holders > 1};
    for (const auto& [forward, count] : byForward) {
      sharing.uses += count;
      sharing.forwards += forward ? 1 : 0;
      sharing.outside |= !forward;
      sharing.reused |= forward && count > holders;
    }
    if (sharing.uses > 1)
      findings.shared.push_back(sharing);
  }
}

} // namespace gradplan
