#pragma once

#include "planner/trace/engine.h"
#include "planner/trace/model.h"

namespace gradplan {

class Replica;

/// Tells the coordinator of each contribution to a replica's parameters.
///
/// The engine may be iterating over a node's hooks when a replica goes, so they stay where they
/// are and do nothing, until the node dies or another replica hooks it.
class AccumulatorHooks {
public:
  /// Hooks the parameters that have become trainable, or have a new accumulator after a cast.
  void refresh(const std::shared_ptr<Replica>& replica);

  /// Whether the task may add to any of the parameters.
  bool mayRunIn(const engine::GraphTask& task) const;
  /// The parameters that the task itself leads to, leaving nested tasks aside.
  ParameterIds targetsOf(const engine::GraphTask& task) const;

private:
  /// A parameter holds its accumulator only weakly.
  std::vector<engine::NodePtr> accumulators_;
};

/// For this run of the task, tells the coordinator of each gradient that a node other than a lookup
/// passes straight to one of the tables.
void hookDenseUses(const engine::GraphTask& task, const std::shared_ptr<Replica>& replica,
                   llvm::ArrayRef<ParameterId> tables);

} // namespace gradplan
