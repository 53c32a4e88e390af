#pragma once

#include "planner/report/timeline.h"
#include "planner/trace/backward_tracer.h"
#include "runtime/protocol/idle_watch.h"
#include "runtime/torch/drift_watch.h"
#include "runtime/torch/forward_log.h"
#include "runtime/torch/hooks.h"
#include "runtime/torch/plan_keeper.h"
#include "runtime/torch/weight_watch.h"

#include <atomic>

namespace gradplan {

class Session;

/// When a bucket is launched.
enum class Moment : uint8_t { InBackward, AfterBackward, AfterThrow };

/// What a wrapper needs to join the other ranks.
struct Connection {
  SideBackendFactory makeSideBackend;
  NamedTensors buffers;
};

/// One wrapper on one rank: its parameters, and its part in the current backward pass.
/// Everything but `syncFlag` is guarded by the coordinator's lock.
class Replica : public std::enable_shared_from_this<Replica> {
public:
  enum class Role : uint8_t {
    /// The pass cannot add to our gradients: `autograd.grad`, or `inputs=` naming none of them.
    Excluded,
    /// None of our forwards feeds it, though it may still reach our parameters.
    Unfed,
    /// Only forwards under `no_sync` feed it, or run in it.
    Local,
    /// A syncing forward feeds it, runs in it, or has armed the wrapper for it.
    Synced,
    /// It was `Unfed`, and is a round if all ranks run such a pass.
    Unwrapped,
    /// They do not.
    Missed,
    /// There is no pass: this rank is out of inputs, and follows the others' round.
    Shadow,
  };

  Replica(const NamedTensors& parameters, Group group, Options options);

  /// DDP's `require_backward_grad_sync`.
  std::atomic<bool> syncFlag = true;
  /// Null before it connects, and once other ranks are known to have dropped it.
  std::shared_ptr<Session> session;
  /// Set while it waits for its first round to connect.
  std::optional<Connection> pendingConnection;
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

  const std::optional<UnevenInputs>& unevenInputs() const { return unevenInputs_; }
  void expectUnevenInputs(std::optional<UnevenInputs> policy);
  /// Returns whether it has stepped before with no round since, though syncing is on.
  bool noteOptimizerStep(int64_t optimizer);
  /// Names one of them whose gradient is not the latest mean. Under `strict`, it throws that.
  std::optional<std::string> complainOfStep(at::TensorList parameters);

  // Forwards.

  void reserveMemory() { reducer_.reserveMemory(); }
  bool wantsTrace() const { return plans_.wantsTrace(); }
  /// Nothing once the plan has its times.
  std::optional<Stopwatch> startTiming() const;
  bool expectsBackward() const { return armed_ != Armed::No || !forwards_.empty(); }
  const Forward* endOfLongChain() const { return forwards_.endOfLongChain(); }
  uint64_t lastForward() const { return lastForward_; }
  void logForward(LoggedForward forward);
  /// A checkpoint around the wrapper recomputes it, or a hook runs it.
  void noteForwardInBackward();
  void armNextPass() { armed_ = Armed::ForNextPass; }

  // A backward pass.

  void beginPass(const engine::GraphTask& task);
  /// Call once the pass has met the other ranks, so that no wait for them is timed.
  void timeBackward() { backwardTime_ = startTiming(); }
  void beginShadow();
  /// Takes the forwards that feed a task of the pass.
  void claimForwards(const engine::GraphTask& task);
  Role role() const { return role_; }
  bool syncs() const { return role_ == Role::Synced || role_ == Role::Unwrapped; }
  bool hasContribution() const { return !reached_.empty(); }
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
  /// Makes an `Unfed` pass `Synced` if a forward has armed the wrapper, and the pass is known to
  /// reach a parameter that no other replica answers for.
  void claimIfArmed(llvm::ArrayRef<Replica*> replicas);
  /// The same once backward has ended. Without such a forward, the pass becomes `Unwrapped`.
  void claimUnfed(llvm::ArrayRef<Replica*> replicas);
  /// Other ranks have not come to an `Unwrapped` pass.
  void stayLocal() { role_ = role_ == Role::Unwrapped ? Role::Missed : role_; }
  /// Why the gradients of this pass cannot be averaged, if they cannot.
  std::optional<std::string> refusal() const;
  void endBackward();
  void endPass();

  // A round.

  void launch(const Channel& channel, size_t bucket, Moment moment);
  llvm::ArrayRef<Gradient> gradients() const { return reducer_.gradients(); }
  Report report() const;
  /// Whether a syncing forward since the last round is unused. Known once backward has ended.
  bool hasLeftForward() const { return hasLeftForward_; }
  /// The first that has gone and not come back, in words.
  std::optional<std::string> stuckBucket() const;
  /// These take all ranks' facts. Replicas can share parameters, so all reduce before any
  /// concludes.
  void findUnseenWrites(const Channel& channel, Report& merged) const {
    reducer_.findUnseenWrites(channel, merged);
  }
  void reduce(const Channel& channel, const Report& merged);
  void conclude(const Channel& channel, const Report& merged, const BackwardTracer* tracer);
  /// Warns if the weights differ between ranks. Under `strict`, it returns that instead.
  std::optional<std::string> compareWeights(const Channel& channel, const Report& merged,
                                            bool allHaveInputs);
  /// These average what backward passes in final callbacks have added since the round.
  void beginFollowUp();
  void followUp(const Channel& channel, const Report& merged);
  /// Under `strict`, how the round left the plan, if it did.
  std::optional<std::string> violation(llvm::ArrayRef<uint8_t> facts) const;

private:
  enum class Armed : uint8_t {
    No,
    /// A syncing forward has run since the last round.
    ByForward,
    ForNextPass,
  };

  bool reachesOwnParameter(llvm::ArrayRef<Replica*> replicas) const;
  /// Those of each forward that feeds the pass.
  llvm::SmallVector<engine::NodeRange> forwardNodes() const;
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
  DriftWatch drift_;
  std::optional<UnevenInputs> unevenInputs_;
  /// Each `.grad` from before this rank ran out of inputs.
  std::vector<at::Tensor> ownGradients_;
  Counts counts_;
  uint64_t serial_ = 0;
  uint64_t lastForward_ = 0;
  Armed armed_ = Armed::No;

  Role role_ = Role::Excluded;
  std::vector<LoggedForward> feeding_;
  /// What shows that an unfed pass is ours: a retained output, and parameters ahead and behind.
  bool revisited_ = false;
  ParameterIds targets_;
  ParameterIds reached_;
  std::optional<ParameterId> stepped_;
  bool sawOtherCallback_ = false;
  /// A syncing forward has run in an `Excluded` pass, so a nested pass may be a round.
  bool mayNestRound_ = false;
  bool hasLeftForward_ = false;
  Microseconds lapStart_ = 0;
  std::optional<Stopwatch> backwardTime_;
  /// Set while the pass is being traced for this replica.
  std::optional<std::vector<Accumulate>> carried_;
};

} // namespace gradplan
