#include "runtime/torch/interleaving.h"

#include "planner/ir/graph.h"
#include "runtime/protocol/status.h"

#include <llvm/ADT/STLExtras.h>

namespace gradplan {
namespace {

struct PlacedNode {
  /// How far into its forward it was made, from 0 to 1. One between forwards is past them all.
  double depth;
  size_t forward;
  engine::Node* node;

  auto key() const { return std::tuple(depth, forward, node->sequence_nr()); }
};

PlacedNode place(engine::Node& node, llvm::ArrayRef<engine::NodeRange> forwards) {
  for (size_t i = 0; i < forwards.size(); ++i) {
    if (const engine::NodeRange& range = forwards[i]; range.holds(node))
      return {static_cast<double>(node.sequence_nr() - range.begin + 1) /
                  static_cast<double>(range.end - range.begin),
              i, &node};
  }
  return {1, forwards.size(), &node};
}

} // namespace

Interleaving::Interleaving(const engine::GraphTask& task,
                           llvm::ArrayRef<engine::NodeRange> forwards) {
  // A retained graph must keep its numbers, and so must nodes that are in the engine's queue.
  if (forwards.size() < 2 || task.keep_graph_ || !engine::hasNothingQueued(task))
    return;
  const engine::NodeRange span{forwards.front().thread, forwards.front().begin,
                               forwards.back().end};
  std::vector<PlacedNode> placed;
  engine::forEachNode(task, [&](engine::Node& node) {
    if (span.holds(node))
      placed.push_back(place(node, forwards));
  });
  if (llvm::any_of(placed, [&](const PlacedNode& entry) {
        return entry.forward < forwards.size() && !isIndifferentToOrder(entry.node->name());
      }))
    return;
  std::ranges::sort(placed, {}, &PlacedNode::key);
  for (const PlacedNode& entry : placed) {
    nodes_.push_back(entry.node);
    fingerprint_ = digest(fingerprint_ + entry.forward + typeid(*entry.node).hash_code());
  }
}

void Interleaving::apply() const {
  std::vector<uint64_t> numbers(nodes_.size());
  llvm::transform(nodes_, numbers.begin(), std::mem_fn(&engine::Node::sequence_nr));
  llvm::sort(numbers);
  for (size_t i = 0; i < nodes_.size(); ++i)
    nodes_[i]->set_sequence_nr(numbers[i]);
}

} // namespace gradplan
