#pragma once

#include "planner/report/timeline.h"
#include "planner/trace/backward_tracer.h"
#include "runtime/protocol/idle_watch.h"
#include "runtime/torch/forward_log.h"
#include "runtime/torch/hooks.h"
#include "runtime/torch/plan_keeper.h"
#include "runtime/torch/weight_watch.h"

#include <atomic>

namespace gradplan {

class Session;

/// When a bucket is launched.
enum class Moment : uint8_t { InBackward, AfterBackward, AfterThrow };

/// One wrapper on one rank: its parameters, and its part in the current backward pass.
/// Everything but `syncFlag` is guarded by the coordinator's lock.
class Replica : public std::enable_shared_from_this<Replica> {
public:
  enum class Role : uint8_t {
    /// The pass cannot add to our gradients: `autograd.grad`, or `inputs=` naming none of them.
    Excluded,
    /// None of our forwards feeds it, though it may still reach our parameters.
    Unfed,
    /// Only forwards under `no_sync` feed it.
    Local,
    /// A syncing forward feeds it.
    Synced,
    /// It was `Unfed`, and is a round all the same.
    Unwrapped,
    /// There is no pass: this rank is out of inputs, and follows the others' round.
    Shadow,
  };

  Replica(const NamedTensors& parameters, Group group, Options options);

  /// DDP's `require_backward_grad_sync`.
  std::atomic<bool> syncFlag = true;
  /// Null before it connects, and once other ranks are known to have dropped it.
  std::shared_ptr<Session> session;
  std::optional<UnevenInputs> unevenInputs;
  /// Null unless one is being recorded.
  std::shared_ptr<Timeline> timeline;

  const Group& group() const { return group_; }
  void reconfigure(llvm::function_ref<void(Options&)> change);
  const Model& model() const { return model_; }
  const std::optional<Schedule>& schedule() const { return plans_.schedule(); }
  const std::optional<Graph>& trace() const { return plans_.trace(); }
  Progress& progress() { return reducer_.progress(); }
  Counts counts() const;

  /// What must be the same on all ranks, a line each.
  std::string describe() const;
  /// `serial` rises with each wrapper that the process connects.
  void connect(uint64_t serial);
  uint64_t serial() const { return serial_; }
  bool isConnected() const { return serial_ != 0; }

  // Forwards.

  void reserveMemory() { reducer_.reserveMemory(); }
  bool wantsTrace() const { return plans_.wantsTrace(); }
  /// Nothing once the plan has its times.
  std::optional<Stopwatch> startTiming() const;
  bool expectsBackward() const { return armed_ || !forwards_.empty(); }
  uint64_t lastForward() const { return lastForward_; }
  void logForward(LoggedForward forward);
  /// A forward that runs during backward is being recomputed by a checkpoint around the wrapper.
  void noteRecomputedForward();
  void armNextPass() { armed_ = true; }

  // A backward pass.

  void beginPass(const engine::GraphTask& task);
  /// Call once the pass has met the other ranks, so that no wait for them is timed.
  void timeBackward() { backwardTime_ = startTiming(); }
  void beginShadow();
  /// Takes the forwards that feed a task of the pass.
  void claimForwards(const engine::GraphTask& task);
  Role role() const { return role_; }
  bool syncs() const { return role_ == Role::Synced || role_ == Role::Unwrapped; }
  bool isInvolved() const {
    return syncs() || role_ == Role::Local || revisited_ || !targets_.empty() || !reached_.empty();
  }
  /// Notes what a trace needs from before the first contribution.
  void prepareTrace();

  void beforeContribution(ParameterId id);
  void afterContribution(ParameterId id, bool isDefined);
  void afterDenseUse(ParameterId table, const at::Tensor& part);
  /// One could be at any `.grad`, so none may move into its bucket.
  void noteOtherFinalCallback() { sawOtherCallback_ = true; }
  /// Turns `Unfed` into `Unwrapped` if the pass reached a parameter that no other replica answers
  /// for.
  void claimUnwrapped(llvm::ArrayRef<Replica*> replicas);
  /// Why the gradients of this pass cannot be averaged, if they cannot.
  std::optional<std::string> refusal() const;
  void endBackward();
  void endPass();

  // A round.

  /// The same on all ranks. A round that is traced or timed keeps the engine's order.
  bool interleaves() const {
    return reducer_.interleaves() && !wantsTrace() && !plans_.wantsTimes();
  }
  /// Those of each forward that feeds the pass.
  llvm::SmallVector<engine::NodeRange> forwardNodes() const;
  void launch(const Channel& channel, size_t bucket, Moment moment);
  llvm::ArrayRef<Gradient> gradients() const { return reducer_.gradients(); }
  Report report() const;
  /// Those since the last round. Known once backward has ended.
  const Leftovers& leftovers() const { return leftovers_; }
  /// The first that has gone and not come back, in words.
  std::optional<std::string> stuckBucket() const;
  /// These take all ranks' facts. Replicas can share parameters, so all reduce before any
  /// concludes.
  void reduce(const Channel& channel, const Report& merged);
  void conclude(const Channel& channel, const Report& merged, const BackwardTracer* tracer);
  /// Under `strict`, how the round left the plan, if it did.
  std::optional<std::string> violation(llvm::ArrayRef<uint8_t> facts) const;

private:
  /// Ends a span of the timeline, and begins the next.
  void lap(const char* name);
  TimedStep timedStep() const;
  Graph buildTrace(const BackwardTracer& tracer) const;

  Group group_;
  Options options_;
  Model model_;
  Reducer reducer_;
  PlanKeeper plans_;
  AccumulatorHooks hooks_;
  ForwardLog forwards_;
  IdleWatch idle_;
  WeightWatch weights_;
  Counts counts_;
  uint64_t serial_ = 0;
  uint64_t lastForward_ = 0;
  bool armed_ = false;

  Role role_ = Role::Excluded;
  std::vector<LoggedForward> feeding_;
  /// What shows that an unfed pass is ours: a retained output, and parameters ahead and behind.
  bool revisited_ = false;
  ParameterIds targets_;
  ParameterIds reached_;
  std::optional<ParameterId> stepped_;
  bool sawOtherCallback_ = false;
  Leftovers leftovers_;
  Microseconds lapStart_ = 0;
  std::optional<Stopwatch> backwardTime_;
  /// Set while the pass is being traced for this replica.
  std::optional<std::vector<Accumulate>> carried_;
};

} // namespace gradplan
