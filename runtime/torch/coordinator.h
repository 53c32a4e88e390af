#pragma once

#include "runtime/torch/session.h"

#include <list>
#include <mutex>

namespace gradplan {

/// Follows each outermost backward pass of the process, and orders the collectives of all
/// wrappers in it, across all process groups.
///
/// Hold `lock()` for every call. The trainer's thread reports forwards; the rest comes from the
/// autograd engine's threads.
class Coordinator {
public:
  static Coordinator& get();

  /// Recursive, because an operator that we run can call back into us.
  [[nodiscard]] std::unique_lock<std::recursive_mutex> lock() { return std::unique_lock(mutex_); }

  /// A collective on the replica's group.
  void admit(const std::shared_ptr<Replica>& replica, const HostBackendFactory& makeHostBackend,
             const NamedTensors& buffers);

  void beforeForward(const Replica& replica);
  void afterForward(Replica& replica, LoggedForward forward);

  void beforeContribution(Replica& replica, ParameterId id);
  void afterContribution(Replica& replica, ParameterId id, bool isDefined);

private:
  struct Pass {
    uint64_t id = 0;
    std::weak_ptr<engine::GraphTask> task;
    bool createsGraph = false;
    std::vector<Replica*> replicas;
    /// Those with a live replica, in the order in which they were made.
    std::vector<Session*> sessions;
    std::unique_ptr<BackwardTracer> tracer;
    /// From a place where the engine would have swallowed it.
    std::exception_ptr error;

    bool involvesUs() const;
  };

  Coordinator();

  static std::unique_ptr<at::ObserverContext> onBackwardNode(const at::RecordFunction& call);
  static void onModelCollective(std::string_view name);
  void watchForPasses(bool on);
  Session* findSession(const Group& group);

  void notice(engine::GraphTask& task);
  void begin(engine::GraphTask& task);
  static void startTraceIfWanted(Pass& pass);
  void finish(uint64_t id);
  static void refuseIfUnsupported(const Pass& pass);
  void abandonIfFailed();
  void release();

  std::recursive_mutex mutex_;
  std::list<Session> sessions_;
  uint64_t admitted_ = 0;
  std::unique_ptr<Pass> pass_;
  at::CallbackHandle watch_;
  bool watching_ = true;
};

} // namespace gradplan
