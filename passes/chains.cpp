// The engine runs later nodes first, so backward goes through several forwards one after another.
// A gradient that they share is then complete only in the last of these chains.

#include "passes/passes.h"

namespace gradplan {

void findChains(const Graph& graph, Schedule& schedule) {
  schedule.chains.reset();
  bool mayReorder = true;
  std::vector<std::optional<Microseconds>> starts(graph.forwards.size());
  walk(graph.backward, [&](const Op& op, Place place) {
    mayReorder &= !op.as<Collective>();
    if (const auto* node = op.as<Node>(); node && place.forward) {
      mayReorder &= isIndifferentToOrder(node->name);
      starts[*place.forward] = starts[*place.forward].value_or(op.start);
    }
  });
  if (!mayReorder || starts.size() < 2)
    return;
  const std::optional<Microseconds> first = starts.back();
  const std::optional<Microseconds> last = starts.front();
  if (first && last && *first < *last && *last < graph.duration)
    schedule.chains = {static_cast<uint32_t>(starts.size()), *first, *last};
}

} // namespace gradplan
