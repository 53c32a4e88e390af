// The engine runs later nodes first, so backward goes through several forwards one after another.
// A gradient that they share is then complete only in the last of these chains.

#include "passes/passes.h"

namespace gradplan {

void findChains(const Graph& graph, Findings& findings) {
  findings.chains.reset();
  bool mayReorder = true;
  bool isInTurn = false;
  std::vector<std::optional<Microseconds>> starts(graph.forwards.size());
  walk(graph.backward, [&](const Op& op, Place place) {
    mayReorder &= !op.as<Collective>();
    if (const auto* node = op.as<Node>(); node && place.forward) {
      mayReorder &= isIndifferentToOrder(node->name);
      if (*place.forward == 0 && !starts.front())
        isInTurn = starts.back().has_value();
      starts[*place.forward] = starts[*place.forward].value_or(op.start);
    }
  });
  if (!mayReorder || !isInTurn)
    return;
  // Whether there are chains must not depend on the clock, so times that it gave as equal are
  // parted.
  findings.duration = std::max(graph.duration, kShortestChainedBackward);
  const auto lastAt =
      std::clamp<Microseconds>(starts.front().value_or(0), 1, findings.duration - 1);
  findings.chains = {static_cast<uint32_t>(starts.size()),
                     std::min(starts.back().value_or(0), lastAt - 1), lastAt};
}

} // namespace gradplan
