#pragma once

#include "planner/trace/backward_tracer.h"
#include "runtime/autograd/forward_log.h"
#include "runtime/autograd/hooks.h"
#include "runtime/autograd/weight_watch.h"
#include "runtime/protocol/replica.h"

namespace gradplan {

/// Watches one model's forwards and backward passes, and tells its replica what they mean.
/// One thread calls it at a time.
class ModelWatcher final : public PassRecord {
public:
  /// The watchers of all models in a pass, which may share parameters.
  using All = llvm::ArrayRef<const ModelWatcher*>;

  ModelWatcher(const Model& model, Replica& replica, std::weak_ptr<ContributionListener> listener,
               bool syncsUnwrapped);

  /// `serial` rises with each wrapper that the process connects.
  void connect(uint64_t serial);
  uint64_t serial() const { return serial_; }
  bool isConnected() const { return serial_ != 0; }
  void refreshHooks() { hooks_.refresh(); }

  /// Null once the plan has its times.
  std::shared_ptr<DeviceStopwatch> startTiming() const;
  const Forward* endOfLongChain() const { return forwards_.endOfLongChain(); }
  void logForward(LoggedForward forward);
  /// Whether a forward is pending that a task yet to be seen could tie to this pass.
  bool awaitsForward() const;

  void beginPass(const engine::GraphTask& task, bool createsGraph);
  /// Takes the forwards that feed a task of the pass.
  void claimForwards(const engine::GraphTask& task);
  /// These are the `Participant`'s.
  void claimIfArmed(All watchers);
  void claimUnfed(All watchers);
  bool isInvolved() const;

  /// Call before the first contribution. The tracer must last until `endPass`.
  void beginTrace(const BackwardTracer& tracer);
  /// Call once the pass has met the other ranks, so that no wait for them is timed.
  void timeBackward() { pass_.time = startTiming(); }

  void beforeContribution(ParameterId id) { weights_.before(id, model_.tensor(id)); }
  /// One that `adds` nothing still counts for the schedule, as it does in a trace.
  void afterContribution(ParameterId id, bool adds, bool wasStepped);
  void endBackward();
  void endPass() { pass_ = {}; }

  void requireSupported() const override;
  bool isTraced() const override { return pass_.tracer != nullptr; }
  Graph trace() const override;
  TimedStep times() const override;

private:
  /// What lasts for one pass.
  struct Pass {
    bool createsGraph = false;
    std::vector<LoggedForward> feeding;
    /// What shows that an unfed pass is ours: a retained output, and the parameters ahead.
    bool revisited = false;
    ParameterIds targets;
    /// One that a hook has stepped, or whose gradient it has cleared.
    std::optional<ParameterId> stepped;
    std::shared_ptr<DeviceStopwatch> time;
    const BackwardTracer* tracer = nullptr;
    std::vector<Accumulate> carried;
  };

  bool reachesOwnParameter(All watchers) const;

  const Model& model_;
  Replica& replica_;
  Participant& participant_;
  bool syncsUnwrapped_;
  uint64_t serial_ = 0;
  AccumulatorHooks hooks_;
  ForwardLog forwards_;
  WeightWatch weights_;
  Pass pass_;
};

} // namespace gradplan
