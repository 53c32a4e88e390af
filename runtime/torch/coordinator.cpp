// A pass is caught at its first node, by a RecordFunction callback that is on only between passes.
// From there the outermost task itself says when it ends or fails. Hooks on parameters alone could
// not find that task, as they may all fire inside nested ones, on other threads.

#include "runtime/torch/coordinator.h"

#include "runtime/torch/agreement.h"

#include <c10/core/StreamGuard.h>

#include <pthread.h>

namespace gradplan {
namespace {

/// Callbacks can queue more callbacks, and another library's may want to be last as well.
constexpr int kCallbackGenerations = 8;

} // namespace

bool Coordinator::Pass::involvesUs() const {
  return llvm::any_of(replicas, std::mem_fn(&Replica::isInvolved));
}

bool Coordinator::Pass::awaitsForward() const {
  return llvm::any_of(replicas, [](const Replica* replica) {
    return !replica->syncs() && replica->expectsBackward();
  });
}

Coordinator& Coordinator::get() {
  // Never destroyed: the engine's threads outlive static destructors.
  static auto* const coordinator = new Coordinator;
  return *coordinator;
}

Coordinator::Coordinator()
    : watch_(at::addGlobalCallback(at::RecordFunctionCallback(onBackwardNode)
                                       .scopes({at::RecordScope::BACKWARD_FUNCTION}))) {
  tapCollectives({beforeCollective, afterCollective, afterWait});
  pthread_atfork(nullptr, nullptr, afterFork);
}

// In the child. A thread that was not copied may have held the lock, in the middle of a pass.
void Coordinator::afterFork() {
  Coordinator& self = get();
  std::construct_at(&self.mutex_);
  std::construct_at(&self.pass_);
  std::construct_at(&self.sessions_);
  self.admittedBeforeFork_ = self.admitted_;
}

bool Coordinator::isInherited(const Replica& replica) {
  return replica.isConnected() && replica.serial() <= get().admittedBeforeFork_;
}

void Coordinator::watchForPasses(bool on) {
  if (std::exchange(watching_, on) != on)
    on ? at::reenableCallback(watch_) : at::disableCallback(watch_);
}

void Coordinator::admit(const std::shared_ptr<Replica>& replica,
                        const SideBackendFactory& makeSideBackend, const NamedTensors& buffers) {
  TORCH_CHECK(!replica->isConnected(), "gradplan: this wrapper is connected already");
  TORCH_CHECK(!engine::currentTask(), "gradplan: cannot wrap a model during a backward pass");
  abandonIfFailed();

  auto session =
      std::make_shared<Session>(replica->group(), makeSideBackend, replica->model().device());
  std::string description = replica->describe();
  for (const auto& [name, buffer] : buffers)
    description +=
        c10::str("buffer '", name, "' (", buffer.scalar_type(), ", shape ", buffer.sizes(), ")\n");
  requireSameOnAllRanks(session->channel(), description);

  std::shared_ptr<Session> previous;
  std::erase_if(sessions_, [&](const std::weak_ptr<Session>& entry) {
    const auto other = entry.lock();
    if (other && other->channel().group() == replica->group())
      previous = other;
    return !other || other == previous;
  });
  session->succeed(previous.get(), replica);
  sessions_.push_back(session);
  replica->connect(++admitted_);
  watchForPasses(true);
}

void Coordinator::beforeForward(Replica& replica) {
  TORCH_CHECK(replica.isConnected(), "gradplan: call connect() before the first forward");
  TORCH_CHECK(replica.session,
              "gradplan: other ranks have dropped this wrapper, so it cannot train");
  if (!engine::currentTask())
    trainerThread_ = std::this_thread::get_id();
  abandonIfFailed();
  replica.session->requireInStep();
  // Running out of memory here costs one forward. In backward it would cost all ranks a round.
  if (!pass_)
    replica.reserveMemory();
}

void Coordinator::afterForward(Replica& replica, LoggedForward forward) {
  if (engine::currentTask()) {
    replica.noteRecomputedForward();
    return;
  }
  replica.logForward(std::move(forward));
  watchForPasses(true); // It is off if another thread is in a backward pass.
}

std::unique_ptr<at::ObserverContext>
Coordinator::onBackwardNode(const at::RecordFunction& /*call*/) {
  thread_local std::optional<uint64_t> lastNoticed;
  engine::GraphTask* task = engine::currentTask();
  if (!task || std::exchange(lastNoticed, task->id_) == task->id_)
    return nullptr;
  const auto lock = get().lock();
  engine::isOutermost(*task) ? get().notice(*task) : get().noticeNested(*task);
  return nullptr;
}

// A reentrant checkpoint's closure can hold the only path to a wrapper's output.
void Coordinator::noticeNested(const engine::GraphTask& task) {
  if (!pass_)
    return;
  for (Replica* replica : pass_->replicas)
    replica->claimForwards(task);
}

// Of passes that run at once on different threads, the first to involve us keeps our attention.
void Coordinator::notice(engine::GraphTask& task) {
  if (pass_ && pass_->id == task.id_)
    return;
  abandonIfFailed();
  if (engine::isOver(task) || (pass_ && pass_->involvesUs()))
    return;
  release();
  begin(task);
}

void Coordinator::begin(engine::GraphTask& task) {
  pass_ = std::make_unique<Pass>(Pass{.id = task.id_,
                                      .task = task.weak_from_this(),
                                      .createsGraph = c10::GradMode::is_enabled(),
                                      .callerStreams = engine::callerStreams(task)});
  Pass& pass = *pass_;
  for (const std::weak_ptr<Session>& entry : sessions_) {
    if (auto session = entry.lock()) {
      session->pin(pass.replicas);
      pass.sessions.push_back(std::move(session));
    }
  }
  if (pass.replicas.empty()) {
    pass_.reset();
    watchForPasses(false);
    return;
  }

  finishAfterOtherCallbacks(pass.id, kCallbackGenerations);
  task.future_result_->addCallback([this](c10::ivalue::Future& /*result*/) {
    const auto held = lock();
    abandonIfFailed();
  });

  try {
    for (Replica* replica : pass.replicas)
      replica->beginPass(task);
    watchForPasses(pass.awaitsForward());
    startTraceIfWanted(pass);
    for (const auto& session : pass.sessions)
      session->begin(task);
    llvm::for_each(pass.replicas, std::mem_fn(&Replica::timeBackward));
    advance();
  } catch (const std::exception&) {
    pass.error = std::current_exception();
  }
}

void Coordinator::startTraceIfWanted(Pass& pass) {
  for (Replica* replica : pass.replicas) {
    // An unfed replica may yet be reached. One that never has been, beside one that is being
    // trained, is a bystander, and must not have every pass traced for it.
    const bool mayBeReached = replica->role() == Replica::Role::Unfed && replica->syncFlag &&
                              (!pass.involvesUs() || replica->counts().rounds > 0);
    if (!replica->wantsTrace() || !(replica->syncs() || mayBeReached))
      continue;
    replica->prepareTrace();
    if (!pass.tracer)
      pass.tracer = std::make_unique<BackwardTracer>();
  }
}

void Coordinator::beforeContribution(Replica& replica, ParameterId id) {
  engine::GraphTask* task = engine::currentTask();
  if (replica.session && task && engine::isOutermost(*task) && !engine::isOver(*task)) {
    notice(*task);
    TORCH_CHECK(pass_ && pass_->id == task->id_,
                "gradplan: two threads ran backward passes through wrapped models at once, so the "
                "ranks cannot agree on an order. Run them one after the other.");
  }
  TORCH_CHECK(pass_ || !replica.session,
              "gradplan: cannot find the outermost backward pass. Leave "
              "torch's RecordFunction callbacks enabled, and run one backward pass at a time.");
  replica.beforeContribution(id);
}

void Coordinator::afterContribution(Replica& replica, ParameterId id, bool isDefined) {
  replica.afterContribution(id, isDefined);
  advance();
}

void Coordinator::afterDenseUse(Replica& replica, ParameterId table, const at::Tensor& part) {
  if (!pass_)
    return;
  replica.afterDenseUse(table, part);
  advance();
}

// Only the first group launches as its gradients complete. The others wait for a point that all
// ranks share, the model's next collective or the end, so that the groups keep one order.
void Coordinator::advance() {
  if (pass_ && !pass_->error)
    pass_->sessions.front()->advance();
}

void Coordinator::beforeCollective(const TappedCollective& collective) {
  Coordinator& self = get();
  if (collective.isOwn) {
    const auto held = self.lock();
    if (self.pass_)
      self.pass_->fence.before(collective);
    return;
  }
  // The trainer's collectives must follow those of a round that a device's thread is abandoning.
  // Other threads' have no place in the order, and must not wait for a round to end.
  const bool inBackward = engine::currentTask() != nullptr;
  std::unique_lock lock(self.mutex_, std::defer_lock);
  if (inBackward || self.trainerThread_ == std::this_thread::get_id())
    lock.lock();
  else if (!lock.try_lock())
    return;

  self.abandonIfFailed();
  if (!self.pass_ || !inBackward)
    return;
  if (self.pass_->tracer)
    BackwardTracer::noteCollective(std::string(collective.name));
  for (const auto& session : self.pass_->sessions)
    session->yieldToModel();
  self.pass_->fence.before(collective);
}

void Coordinator::afterCollective(const TappedCollective& collective, const Work& work) {
  if (!collective.isOwn && !engine::currentTask())
    return;
  Coordinator& self = get();
  const auto held = self.lock();
  if (self.pass_)
    self.pass_->fence.after(collective, work);
}

void Coordinator::afterWait(const Work& work) {
  Coordinator& self = get();
  const auto held = self.lock();
  if (self.pass_)
    self.pass_->fence.forget(work);
}

void Coordinator::refuseIfUnsupported(const Pass& pass) {
  for (const Replica* replica : pass.replicas) {
    if (!replica->syncs())
      continue;
    TORCH_CHECK(!pass.createsGraph,
                "gradplan: backward(create_graph=True) is not supported, because the average over "
                "ranks would not be part of the graph. Use torch.autograd.grad, or no_sync().");
    if (const auto refusal = replica->refusal())
      throw std::runtime_error("gradplan: " + *refusal);
  }
}

// The trainer's own final callbacks can still add to gradients.
void Coordinator::finishAfterOtherCallbacks(uint64_t id, int patience) {
  const size_t queuedBefore = engine::finalCallbacks(*engine::currentTask());
  torch::autograd::Engine::get_default_engine().queue_callback([=, this] {
    const auto held = lock();
    if (!pass_ || pass_->id != id)
      return;
    if (patience == 0 || engine::finalCallbacks(*engine::currentTask()) == queuedBefore + 1) {
      finish(*pass_);
      return;
    }
    llvm::for_each(pass_->replicas, std::mem_fn(&Replica::noteOtherFinalCallback));
    finishAfterOtherCallbacks(id, patience - 1);
  });
}

void Coordinator::finish(Pass& pass) {
  const c10::MultiStreamGuard streams(pass.callerStreams);
  if (pass.tracer)
    pass.tracer->stop();
  for (Replica* replica : pass.replicas)
    replica->claimUnwrapped(pass.replicas);
  llvm::for_each(pass.replicas, std::mem_fn(&Replica::endBackward));
  // A throw from here fails the task, which abandons the round like any other error.
  if (pass.error)
    std::rethrow_exception(pass.error);
  refuseIfUnsupported(pass);

  // On a device's thread, only the task can carry a warning back to Python.
  const auto task = pass.task.lock();
  const c10::WarningUtils::WarningHandlerGuard warnings(&task->warning_handler_);
  std::exception_ptr firstError;
  for (const auto& session : pass.sessions) {
    try {
      session->finish(pass.tracer.get());
    } catch (const std::exception&) {
      firstError = firstError ? firstError : std::current_exception();
    }
  }
  if (firstError)
    pass.fence.waitForOwn();
  release();
  if (firstError)
    std::rethrow_exception(firstError);
}

// The failed task calls this, but the trainer's thread wakes first and may get here sooner.
void Coordinator::abandonIfFailed() {
  if (!pass_)
    return;
  const auto task = pass_->task.lock();
  if (task && !task->has_error_ && !task->future_result_->completed())
    return;
  if (pass_->tracer)
    pass_->tracer->stop();
  for (Replica* replica : pass_->replicas)
    replica->claimUnwrapped(pass_->replicas);
  const c10::MultiStreamGuard streams(pass_->callerStreams);
  for (const auto& session : pass_->sessions)
    session->abandon();
  pass_->fence.waitForOwn();
  release();
}

void Coordinator::release() {
  if (const std::unique_ptr<Pass> pass = std::move(pass_)) {
    for (Replica* replica : pass->replicas)
      replica->endPass();
    for (const auto& session : pass->sessions)
      session->unpin();
  }
  watchForPasses(true);
}

} // namespace gradplan
