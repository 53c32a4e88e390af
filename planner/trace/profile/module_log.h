#pragma once

#include "planner/trace/engine.h"

#include <map>

namespace gradplan {

/// Knows which module is running, and which one made each autograd node.
class ModuleLog {
public:
  void enter(std::string name) {
    open_.push_back(std::move(name));
    mark();
  }

  void leave() {
    if (!open_.empty())
      open_.pop_back();
    mark();
  }

  /// In backward, that is the module of the node that runs, unless a recompute has entered another.
  std::string current() const {
    const engine::NodePtr node = torch::autograd::get_current_node();
    if (!open_.empty() || !node)
      return open_.empty() ? "" : open_.back();
    if (engine::accumulatedLeaf(node.get())) // It has no sequence number.
      return "";
    const auto next = marks_.upper_bound({node->thread_id(), node->sequence_nr()});
    return next == marks_.begin() ? "" : std::prev(next)->second;
  }

private:
  void mark() {
    const engine::NodeRange next = engine::NodeRange::startingNow();
    std::string module = current();
    marks_[{next.thread, next.begin}] = std::move(module);
  }

  std::vector<std::string> open_;
  /// By thread, and by the first node that was made in it.
  std::map<std::pair<uint64_t, uint64_t>, std::string> marks_;
};

} // namespace gradplan
