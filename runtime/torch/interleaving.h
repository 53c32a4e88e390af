#pragma once

#include "planner/trace/engine.h"

#include <llvm/ADT/ArrayRef.h>

namespace gradplan {

/// An order for a task's nodes that takes the chains of several forwards side by side.
///
/// The engine runs the ready node with the highest sequence number, so handing the same numbers out
/// anew changes the order and nothing else. Dependencies hold as before.
class Interleaving {
public:
  /// Leaves the order alone.
  Interleaving() = default;
  /// Call from the task's first node. `forwards` are oldest first.
  Interleaving(const engine::GraphTask& task, llvm::ArrayRef<engine::NodeRange> forwards);

  /// The same on ranks whose nodes would run in the same order, and zero if nothing would change.
  uint64_t fingerprint() const { return fingerprint_; }

  void apply() const;

private:
  /// The last to run first.
  std::vector<engine::Node*> nodes_;
  uint64_t fingerprint_ = 0;
};

} // namespace gradplan
