#pragma once

#include "runtime/api/backward_pass.h"

#include <mutex>
#include <thread>

namespace gradplan {

/// Knows the process's wrappers and their sessions, and catches each outermost backward pass and
/// each collective for them.
///
/// Hold `lock()` for every call. The trainer's thread reports forwards; the rest comes from the
/// autograd engine's threads. Those need the GIL while they hold the lock, so nobody may ask for
/// the lock while holding the GIL.
class Coordinator {
public:
  static Coordinator& get();

  /// Recursive, because an operator that we run can call back into us.
  [[nodiscard]] std::unique_lock<std::recursive_mutex> lock() { return std::unique_lock(mutex_); }

  /// Communicates nothing, and needs no lock.
  static std::shared_ptr<WrappedModel> wrap(const NamedTensors& parameters, Group group,
                                            const Options& options);
  /// Whether it was connected before this process was forked. It then takes part in nothing.
  /// Needs no lock.
  static bool isInherited(const WrappedModel& model);

  /// A collective on the model's group.
  void admit(const std::shared_ptr<WrappedModel>& model, const Connection& connection);
  /// Leaves that to the end of the model's first round.
  void admitLater(const std::shared_ptr<WrappedModel>& model, Connection connection);
  /// The connected ones, by session.
  BackwardPass::Models connectedModels() const;
  /// Takes the lock itself, unless a round holds it.
  void sayGoodbye();

  void beforeForward(WrappedModel& model);
  void afterForward(WrappedModel& model, LoggedForward forward);

private:
  class Listener;

  Coordinator();

  static std::unique_ptr<at::ObserverContext> onBackwardNode(const at::RecordFunction& call);
  static void beforeCollective(const TappedCollective& collective);
  static void afterCollective(const TappedCollective& collective, const Work& work);
  static void afterWait(const Work& work);
  static void afterFork();
  void watchForPasses(bool on);
  /// This rank goes on to a collective, so it is past any rendezvous of those who take part in it.
  void passCollectiveOn(const c10d::ProcessGroup& group);

  void notice(engine::GraphTask& task);
  void begin(engine::GraphTask& task);
  void queueLast(int patience);
  void abandonIfFailed();
  void release();

  std::recursive_mutex mutex_;
  /// Their models and sharded optimizers own them.
  std::vector<std::weak_ptr<Session>> sessions_;
  /// Those that are connected, or wait for their first round to be.
  std::vector<std::weak_ptr<WrappedModel>> models_;
  /// The one that wrapped a model or ran a forward last.
  std::atomic<std::thread::id> trainerThread_;
  uint64_t admitted_ = 0;
  uint64_t admittedBeforeFork_ = 0;
  std::unique_ptr<BackwardPass> pass_;
  at::CallbackHandle watch_;
  bool watching_ = true;
};

} // namespace gradplan
