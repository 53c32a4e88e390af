#pragma once

#include "gradplan/data_parallel.h"
#include "planner/report/timeline.h"
#include "runtime/api/module_parameters.h"
#include "runtime/autograd/model_watcher.h"
#include "runtime/buffers/gradient_buffers.h"
#include "runtime/buffers/model_weights.h"
#include "runtime/device/round_clock.h"
#include "runtime/protocol/session.h"

#include <set>

namespace gradplan {

/// What a wrapper needs to join the other ranks.
struct Connection {
  SideBackendFactory makeSideBackend;
  NamedTensors buffers;
};

/// Outside the simulator, each session's transport is one.
inline Channel& channelOf(const Session& session) {
  return dynamic_cast<Channel&>(session.transport());
}

/// The parts of one wrapper, tied together. The coordinator's lock guards it.
class WrappedModel {
public:
  /// Throws a `Mismatch` for a given plan that does not fit.
  WrappedModel(const NamedTensors& parameters, Group group, const Options& options,
               const std::weak_ptr<ContributionListener>& listener);

  const Group group;
  /// Null before it connects, and once other ranks are known to have dropped it.
  std::shared_ptr<Session> session;
  /// Set while it waits for its first round to connect.
  std::optional<Connection> pendingConnection;

  Model model;
  ModelWeights weights;
  GradientBuffers buffers;
  Replica replica;
  ModelWatcher watcher;
  ModuleParameters late;

  /// Empty if only a budget that cannot be met otherwise is to shard optimizers' state.
  std::optional<bool> shardsOptimizer;
  /// A sentence for each optimizer that could not be sharded.
  std::set<std::string> wholeOptimizers;

  /// The buckets then take only what the budget leaves.
  void useBudget(const std::shared_ptr<Budget>& used);
  /// Puts one optimizer's broadcasts into the plan.
  void showSharding(int64_t optimizer, const Sharding& sharding);

  /// What must be the same on all ranks, a line each.
  std::string describe(const NamedTensors& moduleBuffers) const;
  void join(std::shared_ptr<Session> joined);
  void reconfigure(llvm::function_ref<void(BufferSettings&)> change);
  /// Call before a forward.
  void adoptLateParameters();

  void beginPass(const engine::GraphTask& task, bool createsGraph);
  void endBackward();
  void afterAveraging();
  void endPass();

  RunRecord record(std::string title, DdpSetting setting) const;

  /// Null unless one is being recorded.
  Timeline* timeline() const { return timeline_.get(); }
  void startTimeline();
  std::shared_ptr<Timeline> takeTimeline();

private:
  /// A collective, for the ids that stand for other tensors now.
  void takeIn(const ParameterIds& changed);
  /// Ends a span of the timeline, and begins the next.
  void lap(const char* name);

  /// The lines of `describe` for the options that never change.
  std::string options_;
  std::map<int64_t, Sharding> shardings_;
  std::weak_ptr<Budget> budget_;
  std::optional<RoundClock> clock_;
  std::shared_ptr<Timeline> timeline_;
  Microseconds lapStart_ = 0;
};

} // namespace gradplan
