#pragma once

#include "planner/ir/graph.h"
#include "planner/ir/schedule.h"

#include <random>

namespace gradplan {

/// The standard library's distributions differ between versions, and a seed must replay anywhere.
class Dice {
public:
  explicit Dice(uint64_t seed) : engine_(seed) {}

  uint32_t below(size_t bound) { return engine_() % bound; }
  bool oneIn(size_t odds) { return below(odds) == 0; }

  template <typename T>
  void shuffle(std::vector<T>& items) {
    for (size_t size = items.size(); size > 1; --size)
      std::swap(items[size - 1], items[below(size)]);
  }

private:
  std::mt19937_64 engine_;
};

/// An iteration with nested segments, shared and unused parameters, and this many collectives.
Graph randomGraph(Dice& dice, size_t parameters, uint32_t collectives);

/// The graph's own plan, that of another, one that no pass would make, or none.
Schedule randomPlan(Dice& dice, const Graph& graph, uint32_t collectives);

} // namespace gradplan
