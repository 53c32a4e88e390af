// Replaying an operator costs its time, and frees its saved results. It also needs the operators
// behind its inputs that are not saved. For a price on each byte, the best set to replay is thus a
// closure of the greatest weight, which a minimum cut finds. The sets grow with the price, so each
// cut splits the operators that are left into a cheaper part and a dearer one.
//
// Only saved values are ever kept. So a temporary dies at once, and a segment can take its next
// eviction at any time, with no value that it has already freed.

#include "passes/recompute/evictions.h"

#include "passes/recompute/min_cut.h"
#include "planner/cost/eviction_sweep.h"

#include <llvm/ADT/IntEqClasses.h>

namespace gradplan {
namespace {

class EvictionPlanner {
public:
  explicit EvictionPlanner(const Tape& tape) : tape_(tape), results_(tape.operators.size()) {
    for (ValueId id = 0; id < tape.values.size(); ++id) {
      if (const auto& [bytes, producer, isSaved] = tape.values[id]; isSaved && producer) {
        saved_.push_back(id);
        results_[*producer].values.push_back(id);
        results_[*producer].bytes += std::max<int64_t>(bytes, 1);
      }
    }
  }

  std::vector<Eviction> run() const {
    const std::vector<bool> isNeeded = tape_.operatorsFor(saved_, [](ValueId) { return false; });
    std::vector<Operators> undecided(1);
    for (uint32_t op = 0; op < isNeeded.size(); ++op) {
      if (isNeeded[op])
        undecided.back().push_back(op);
    }
    std::vector<Eviction> evictions;
    while (!undecided.empty()) {
      const Operators group = std::move(undecided.back());
      undecided.pop_back();
      std::vector<Operators> parts = split(group);
      if (parts.size() == 1)
        evictions.push_back(evictionOf(group));
      else
        llvm::move(llvm::reverse(parts), std::back_inserter(undecided));
    }
    std::ranges::stable_sort(evictions, {}, priceOf);
    return evictions;
  }

private:
  using Operators = std::vector<uint32_t>;
  /// Positions in a group: an operator, and one that must be replayed with it.
  using Needs = std::vector<std::pair<uint32_t, uint32_t>>;

  Eviction evictionOf(const Operators& group) const {
    Eviction sum;
    for (const uint32_t op : group) {
      llvm::append_range(sum.values, results_[op].values);
      sum.bytes += results_[op].bytes;
      sum.time += tape_.operators[op].time;
    }
    return sum;
  }

  Needs needsWithin(const Operators& group) const {
    Needs needs;
    for (uint32_t i = 0; i < group.size(); ++i) {
      for (const ValueId id : tape_.operators[group[i]].inputs) {
        const auto& [bytes, producer, isSaved] = tape_.values[id];
        if (producer && !isSaved && std::ranges::binary_search(group, *producer))
          needs.emplace_back(i, llvm::lower_bound(group, *producer) - group.begin());
      }
    }
    return needs;
  }

  /// Into parts that need nothing of each other, or else at the group's own price.
  std::vector<Operators> split(const Operators& group) const {
    const Needs needs = needsWithin(group);
    llvm::IntEqClasses related(group.size());
    for (const auto& [op, needed] : needs)
      related.join(op, needed);
    related.compress();
    std::vector<Operators> parts(related.getNumClasses());
    for (uint32_t i = 0; i < group.size(); ++i)
      parts[related[i]].push_back(group[i]);
    return parts.size() == 1 && group.size() > 1 ? cut(group, needs) : parts;
  }

  std::vector<Operators> cut(const Operators& group, const Needs& needs) const {
    using Capacity = FlowNetwork::Capacity;
    const Eviction whole = evictionOf(group);
    const uint32_t source = group.size();
    const uint32_t sink = source + 1;
    FlowNetwork network(sink + 1);
    for (uint32_t i = 0; i < group.size(); ++i) {
      const Capacity gain = (Capacity{results_[group[i]].bytes} * whole.time) -
                            (Capacity{tape_.operators[group[i]].time} * whole.bytes);
      if (gain > 0)
        network.connect(source, i, gain);
      else
        network.connect(i, sink, -gain);
    }
    for (const auto& [op, needed] : needs)
      network.connect(op, needed, FlowNetwork::kUnlimited);
    const std::vector<bool> isCheaper = network.minimumCut(source, sink);
    std::vector<Operators> parts(2);
    for (uint32_t i = 0; i < group.size(); ++i)
      parts[isCheaper[i] ? 0 : 1].push_back(group[i]);
    std::erase(parts, Operators());
    return parts;
  }

  const Tape& tape_;
  std::vector<ValueId> saved_;
  /// For each operator, those that are saved.
  std::vector<Eviction> results_;
};

} // namespace

std::vector<Eviction> planEvictions(const Tape& tape) {
  std::vector<Eviction> evictions = EvictionPlanner(tape).run();
  if (tape.canRerun)
    evictions.push_back({.bytes = tape.obstacleBytes, .time = 1});
  return evictions;
}

} // namespace gradplan
