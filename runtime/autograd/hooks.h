#pragma once

#include "planner/trace/engine.h"
#include "planner/trace/model.h"

namespace gradplan {

/// Hears of the contributions to one model's gradients, on the autograd engine's threads.
class ContributionListener {
public:
  virtual ~ContributionListener() = default;

  virtual void beforeContribution(ParameterId id) = 0;
  /// A node that returns no gradient for a parameter still runs its accumulator.
  virtual void afterContribution(ParameterId id, bool isDefined) = 0;
  virtual void afterDenseUse(ParameterId table, const at::Tensor& part) = 0;
};

/// The hooks on a model's gradient accumulators.
///
/// The engine may be iterating over a node's hooks when the listener goes, so they stay where they
/// are and do nothing, until the node dies or is hooked for another listener.
class AccumulatorHooks {
public:
  AccumulatorHooks(const Model& model, std::weak_ptr<ContributionListener> listener)
      : model_(model), listener_(std::move(listener)) {}

  /// Hooks the parameters that have become trainable, or have a new accumulator after a cast.
  void refresh();
  /// For this run of the task, reports the gradients that up to `uses` nodes other than lookups
  /// pass straight to the table.
  void hookDenseUses(const engine::GraphTask& task, ParameterId table, uint32_t uses) const;

  /// Whether the task may add to any of the parameters.
  bool mayRunIn(const engine::GraphTask& task) const;
  /// The parameters that the task itself leads to, leaving nested tasks aside.
  ParameterIds targetsOf(const engine::GraphTask& task) const;

private:
  const Model& model_;
  std::weak_ptr<ContributionListener> listener_;
  /// A parameter holds its accumulator only weakly.
  std::vector<engine::NodePtr> accumulators_;
};

} // namespace gradplan
