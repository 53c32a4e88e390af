#pragma once

#include "runtime/torch/fence.h"
#include "runtime/torch/session.h"

#include <mutex>
#include <thread>

namespace gradplan {

/// Follows each outermost backward pass of the process, and orders the collectives of all
/// wrappers in it, across all process groups.
///
/// Hold `lock()` for every call. The trainer's thread reports forwards; the rest comes from the
/// autograd engine's threads. Those need the GIL while they hold the lock, so nobody may ask for
/// the lock while holding the GIL.
class Coordinator {
public:
  static Coordinator& get();

  /// Recursive, because an operator that we run can call back into us.
  [[nodiscard]] std::unique_lock<std::recursive_mutex> lock() { return std::unique_lock(mutex_); }

  /// Whether it was connected before this process was forked. It then takes part in nothing.
  /// Needs no lock.
  static bool isInherited(const Replica& replica);

  /// A collective on the replica's group.
  void admit(const std::shared_ptr<Replica>& replica, const Connection& connection);
  /// Leaves that to the end of the replica's first round.
  void admitLater(const std::shared_ptr<Replica>& replica, Connection connection);
  /// This rank goes on to a collective, so it is past any meeting of those who take part in it.
  void passCollectiveOn(const c10d::ProcessGroup& group);
  std::optional<std::string>
  afterOptimizerStep(int64_t optimizer, llvm::function_ref<std::vector<at::Tensor>()> parameters);
  /// Takes the lock itself, unless a round holds it.
  void sayGoodbye();

  void beforeForward(Replica& replica);
  void afterForward(Replica& replica, LoggedForward forward);

  void beforeContribution(Replica& replica, ParameterId id);
  void afterContribution(Replica& replica, ParameterId id, bool isDefined);
  void afterDenseUse(Replica& replica, ParameterId table, const at::Tensor& part);

private:
  struct Pass {
    uint64_t id = 0;
    std::weak_ptr<engine::GraphTask> task;
    bool createsGraph = false;
    /// The round ends on these. The engine does not always restore them for its callbacks.
    std::vector<c10::Stream> callerStreams;
    std::vector<Replica*> replicas;
    /// Those of them that have yet to connect.
    std::vector<std::shared_ptr<Replica>> newcomers;
    /// In the order in which they were made, which ranks with two groups in common share.
    std::vector<std::shared_ptr<Session>> sessions;
    std::unique_ptr<BackwardTracer> tracer;
    Fence fence;
    /// From a place where the engine would have swallowed it.
    std::exception_ptr error;
    /// How many of the task's final callbacks are ours, and how many there were up to our latest.
    size_t ownCallbacks = 0;
    size_t callbacksUpToOurs = 0;
    bool hasEnded = false;

    bool involvesUs() const;
    /// Whether a forward is pending that a task yet to be seen could tie to a replica.
    bool awaitsForward() const;
  };

  Coordinator();

  static std::unique_ptr<at::ObserverContext> onBackwardNode(const at::RecordFunction& call);
  static void beforeCollective(const TappedCollective& collective);
  static void afterCollective(const TappedCollective& collective, const Work& work);
  static void afterWait(const Work& work);
  static void afterFork();
  void watchForPasses(bool on);

  void notice(engine::GraphTask& task);
  void begin(engine::GraphTask& task);
  static void startTraceIfWanted(Pass& pass);
  void noticeNested(const engine::GraphTask& task);
  void queueLast(Pass& pass, int patience);
  void onFinalCallback(Pass& pass, int patience);
  static void endBackward(Pass& pass);
  /// Gives each session its turn, even if one throws. It then throws the first error.
  static void forEachSession(Pass& pass, llvm::function_ref<void(Session&)> step);
  /// Returns whether this is the first round of any.
  bool admitNewcomers(Pass& pass);
  void advance();
  void abandonIfFailed();
  void release();

  std::recursive_mutex mutex_;
  std::vector<std::weak_ptr<Session>> sessions_;
  std::vector<std::weak_ptr<Replica>> newcomers_;
  /// The one that wrapped a model or ran a forward last.
  std::atomic<std::thread::id> trainerThread_;
  uint64_t admitted_ = 0;
  uint64_t admittedBeforeFork_ = 0;
  std::unique_ptr<Pass> pass_;
  at::CallbackHandle watch_;
  bool watching_ = true;
};

} // namespace gradplan
