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
  std::construct_at(&self.newcomers_);
  self.admittedBeforeFork_ = self.admitted_;
}

bool Coordinator::isInherited(const Replica& replica) {
  return replica.isConnected() && replica.serial() <= get().admittedBeforeFork_;
}

void Coordinator::watchForPasses(bool on) {
  if (std::exchange(watching_, on) != on)
    on ? at::reenableCallback(watch_) : at::disableCallback(watch_);
}

void Coordinator::admit(const std::shared_ptr<Replica>& replica, const Connection& connection) {
  TORCH_CHECK(!replica->isConnected(), "gradplan: this wrapper is connected already");
  if (!engine::currentTask())
    trainerThread_ = std::this_thread::get_id();
  abandonIfFailed();
  passCollectiveOn(*replica->group());

  auto session = std::make_shared<Session>(replica->group(), connection.makeSideBackend,
                                           replica->model().device());
  std::string description = replica->describe();
  for (const auto& [name, buffer] : connection.buffers)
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

void Coordinator::admitLater(const std::shared_ptr<Replica>& replica, Connection connection) {
  TORCH_CHECK(!replica->isConnected() && !replica->pendingConnection,
              "gradplan: this wrapper is connected already");
  replica->pendingConnection = std::move(connection);
  newcomers_.push_back(replica);
  watchForPasses(true);
}

void Coordinator::passCollectiveOn(const c10d::ProcessGroup& group) {
  for (const std::weak_ptr<Session>& entry : sessions_) {
    if (const auto session = entry.lock(); session && session->channel().isWithin(group))
      session->meetings().passCollective();
  }
}

// An optimizer can span wrappers that take turns, or one that has been replaced. A round of any
// of them counts.
std::optional<std::string>
Coordinator::afterOptimizerStep(int64_t optimizer,
                                llvm::function_ref<std::vector<at::Tensor>()> parameters) {
  std::vector<std::shared_ptr<Replica>> replicas;
  for (const std::weak_ptr<Session>& entry : sessions_) {
    if (const auto session = entry.lock())
      session->collectReplicas(replicas);
  }
  llvm::SmallVector<Replica*> suspects;
  llvm::SmallVector<Replica*> others;
  for (const auto& replica : replicas)
    (replica->noteOptimizerStep(optimizer) ? suspects : others).push_back(replica.get());
  if (suspects.empty())
    return std::nullopt;

  const std::vector<at::Tensor> stepped = parameters();
  for (const Replica* other : others) {
    if (llvm::any_of(stepped, [&](const at::Tensor& parameter) {
          return other->model().find(parameter.unsafeGetTensorImpl()).has_value();
        }))
      return std::nullopt;
  }
  for (Replica* suspect : suspects) {
    if (auto complaint = suspect->complainOfStep(stepped))
      return complaint;
  }
  return std::nullopt;
}

void Coordinator::sayGoodbye() {
  const std::unique_lock held(mutex_, std::try_to_lock);
  if (!held)
    return;
  for (const std::weak_ptr<Session>& entry : sessions_) {
    if (const auto session = entry.lock())
      session->meetings().leave();
  }
}

void Coordinator::beforeForward(Replica& replica) {
  if (engine::GraphTask* task = engine::currentTask(); !task) {
    trainerThread_ = std::this_thread::get_id();
  } else if (engine::isOutermost(*task) && (!pass_ || pass_->id != task->id_)) {
    // A hook on the loss runs before the first node, and has turned gradients on.
    const at::ThreadLocalStateGuard asInNode(task->thread_locals_);
    notice(*task);
  }
  abandonIfFailed();
  if (replica.pendingConnection)
    return;
  TORCH_CHECK(replica.isConnected(), "gradplan: call connect() before the first forward");
  TORCH_CHECK(replica.session,
              "gradplan: other ranks have dropped this wrapper, so it cannot train");
  replica.session->requireInStep();
  // Running out of memory here costs one forward. In backward it would cost all ranks a round.
  if (!pass_)
    replica.reserveMemory();
}

void Coordinator::afterForward(Replica& replica, LoggedForward forward) {
  if (engine::currentTask()) {
    replica.noteForwardInBackward();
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
  // A hook on the loss can run a whole nested pass before we have seen the one around it.
  engine::isOutermost(*task) || !get().pass_ ? get().notice(*task) : get().noticeNested(*task);
  return nullptr;
}

// A reentrant checkpoint's closure can hold the only path to a wrapper's output.
void Coordinator::noticeNested(const engine::GraphTask& task) {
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
  std::erase_if(newcomers_, [&](const std::weak_ptr<Replica>& entry) {
    auto replica = entry.lock();
    if (!replica || !replica->pendingConnection)
      return true;
    pass.replicas.push_back(replica.get());
    pass.newcomers.push_back(std::move(replica));
    return false;
  });
  if (pass.replicas.empty()) {
    pass_.reset();
    watchForPasses(false);
    return;
  }

  queueLast(pass, kCallbackGenerations);
  task.future_result_->addCallback([this](c10::ivalue::Future& /*result*/) {
    const auto held = lock();
    abandonIfFailed();
  });

  try {
    for (Replica* replica : pass.replicas)
      replica->beginPass(task);
    for (Replica* replica : pass.replicas)
      replica->claimIfArmed(pass.replicas);
    watchForPasses(pass.awaitsForward());
    startTraceIfWanted(pass);
    for (const auto& session : pass.sessions)
      session->begin(pass.createsGraph);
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
  // DDP averages after the callbacks that were queued before its last gradient, and before others.
  if (pass_ && !pass_->hasEnded)
    queueLast(*pass_, kCallbackGenerations);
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
  if (pass_ && !pass_->error && !pass_->sessions.empty())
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
  const bool isTrainers = inBackward || self.trainerThread_ == std::this_thread::get_id();
  if (isTrainers)
    lock.lock();
  else if (!lock.try_lock())
    return;

  self.abandonIfFailed();
  if (isTrainers && collective.group)
    self.passCollectiveOn(*collective.group);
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

void Coordinator::queueLast(Pass& pass, int patience) {
  const auto task = pass.task.lock();
  const size_t queued = task ? engine::finalCallbacks(*task) : 0;
  if (!task || (pass.ownCallbacks > 0 && queued == pass.callbacksUpToOurs))
    return;
  pass.callbacksUpToOurs = queued + 1;
  engine::queueFinalCallback(*task, [this, patience, id = pass.id, number = ++pass.ownCallbacks] {
    const auto held = lock();
    if (pass_ && pass_->id == id && pass_->ownCallbacks == number)
      onFinalCallback(*pass_, patience);
  });
}

// A throw from here fails the task, which abandons the round like any other error.
void Coordinator::onFinalCallback(Pass& pass, int patience) {
  const c10::MultiStreamGuard streams(pass.callerStreams);
  const auto task = pass.task.lock();
  // On a device's thread, only the task can carry a warning back to Python.
  const c10::WarningUtils::WarningHandlerGuard warnings(&task->warning_handler_);
  const bool othersFollow = patience > 0 && engine::finalCallbacks(*task) > pass.callbacksUpToOurs;
  if (pass.callbacksUpToOurs > pass.ownCallbacks)
    llvm::for_each(pass.replicas, std::mem_fn(&Replica::noteOtherFinalCallback));

  const bool hasGradients = llvm::any_of(pass.replicas, [](const Replica* replica) {
    return replica->syncs() && replica->hasContribution();
  });
  if (hasGradients || !othersFollow) {
    const auto average = [&](Session& session) {
      session.average(pass.tracer.get(), othersFollow);
    };
    endBackward(pass);
    forEachSession(pass, average);
    if (admitNewcomers(pass))
      forEachSession(pass, average);
  }
  if (othersFollow) {
    queueLast(pass, patience - 1);
    return;
  }
  forEachSession(pass, [&](Session& session) { session.finish(pass.tracer.get()); });
  release();
}

void Coordinator::endBackward(Pass& pass) {
  for (Replica* replica : pass.replicas)
    replica->claimUnfed(pass.replicas);
  if (std::exchange(pass.hasEnded, true))
    return;
  if (pass.tracer)
    pass.tracer->stop();
  llvm::for_each(pass.replicas, std::mem_fn(&Replica::endBackward));
  if (pass.error)
    std::rethrow_exception(pass.error);
}

void Coordinator::forEachSession(Pass& pass, llvm::function_ref<void(Session&)> step) {
  std::exception_ptr firstError;
  for (const auto& session : pass.sessions) {
    try {
      step(*session);
    } catch (const std::exception&) {
      session->abandon();
      firstError = firstError ? firstError : std::current_exception();
    }
  }
  if (firstError)
    std::rethrow_exception(firstError);
}

// Their group gets a new session, in which the other wrappers have no part in this pass.
bool Coordinator::admitNewcomers(Pass& pass) {
  const auto isFirstRound = [](const auto& replica) {
    return replica->syncs() && !replica->isConnected();
  };
  if (llvm::none_of(pass.newcomers, isFirstRound))
    return false;
  forEachSession(pass, [&](Session& session) { session.finish(pass.tracer.get()); });
  for (Replica* replica : pass.replicas) {
    if (replica->isConnected())
      replica->endPass();
  }
  pass.replicas.clear();
  for (const auto& replica : pass.newcomers)
    pass.replicas.push_back(replica.get());
  for (const auto& session : std::exchange(pass.sessions, {}))
    session->unpin();

  for (const auto& replica : pass.newcomers) {
    if (const auto connection = replica->pendingConnection; connection && replica->syncs())
      admit(replica, *connection);
  }
  for (const auto& replica : pass.newcomers) {
    if (replica->session && !llvm::is_contained(pass.sessions, replica->session))
      pass.sessions.emplace_back(replica->session)->pin(pass.replicas);
  }
  forEachSession(pass, [&](Session& session) { session.begin(pass.createsGraph); });
  return true;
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
    replica->claimUnfed(pass_->replicas);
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
