// A pass is caught at its first node, by a RecordFunction callback that is on only between passes.
// From there the outermost task itself says when it ends or fails. Hooks on parameters alone could
// not find that task, as they may all fire inside nested ones, on other threads.

#include "runtime/api/coordinator.h"

#include "runtime/protocol/agreement.h"

#include <llvm/Support/BuryPointer.h>

#include <pthread.h>

namespace gradplan {
namespace {

/// Callbacks can queue more callbacks, and another library's may want to be last as well.
constexpr int kCallbackGenerations = 8;

template <typename Step>
void withPublicErrors(Step step) {
  try {
    step();
  } catch (const Mismatch& error) {
    throw MismatchError(error.what());
  }
}

} // namespace

/// Owns a model, so that a hook that has found the one keeps the other alive.
class Coordinator::Listener final : public ContributionListener {
public:
  std::unique_ptr<WrappedModel> model;

  // A forked child has the parent's objects but not their threads, and would wait for those
  // forever.
  ~Listener() override {
    if (model && isInherited(*model))
      llvm::BuryPointer(std::move(model));
  }

  void beforeContribution(ParameterId id) override {
    if (isInherited(*model))
      return;
    const auto held = get().lock();
    const std::unique_ptr<BackwardPass>& pass = get().pass_;
    engine::GraphTask* task = engine::currentTask();
    if (model->session && task && engine::isOutermost(*task) && !engine::isOver(*task)) {
      get().notice(*task);
      TORCH_CHECK(pass && pass->id() == engine::idOf(*task),
                  "gradplan: two threads ran backward passes through wrapped models at once, so "
                  "the ranks cannot agree on an order. Run them one after the other.");
    }
    TORCH_CHECK(pass || !model->session,
                "gradplan: cannot find the outermost backward pass. Leave "
                "torch's RecordFunction callbacks enabled, and run one backward pass at a time.");
    model->buffers.gradient(id).beforeContribution();
    model->watcher.beforeContribution(id);
  }

  void afterContribution(ParameterId id, bool isDefined) override {
    if (isInherited(*model))
      return;
    const auto held = get().lock();
    const bool adds = isDefined && model->model.tensor(id).requires_grad();
    model->watcher.afterContribution(id, adds, model->buffers.gradient(id).afterContribution(adds));
    if (!get().pass_)
      return;
    // DDP averages after the callbacks that were queued before its last gradient, and before
    // others.
    if (!get().pass_->hasBackwardEnded())
      get().queueLast(kCallbackGenerations);
    get().pass_->advance();
  }

  void afterDenseUse(ParameterId table, const at::Tensor& part) override {
    if (isInherited(*model))
      return;
    const auto held = get().lock();
    if (!get().pass_)
      return;
    if (auto& split = model->buffers.gradient(table).table)
      split->addDensePart(part);
    model->replica.reducer.progress().contribute(table);
    get().pass_->advance();
  }
};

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
  std::construct_at(&self.models_);
  self.admittedBeforeFork_ = self.admitted_;
}

std::shared_ptr<WrappedModel> Coordinator::wrap(const NamedTensors& parameters, Group group,
                                                const Options& options) {
  const auto listener = std::make_shared<Listener>();
  withPublicErrors([&] {
    listener->model =
        std::make_unique<WrappedModel>(parameters, std::move(group), options, listener);
  });
  return {listener, listener->model.get()};
}

bool Coordinator::isInherited(const WrappedModel& model) {
  return model.watcher.isConnected() && model.watcher.serial() <= get().admittedBeforeFork_;
}

void Coordinator::watchForPasses(bool on) {
  if (std::exchange(watching_, on) != on)
    on ? at::reenableCallback(watch_) : at::disableCallback(watch_);
}

void Coordinator::admit(const std::shared_ptr<WrappedModel>& model, const Connection& connection) {
  TORCH_CHECK(!model->watcher.isConnected(), "gradplan: this wrapper is connected already");
  if (!engine::currentTask())
    trainerThread_ = std::this_thread::get_id();
  abandonIfFailed();
  passCollectiveOn(*model->group);

  const auto session = std::make_shared<Session>(
      std::make_unique<Channel>(model->group, connection.makeSideBackend, model->model.device()),
      torchHost(), [this, group = model->group.get()] { passCollectiveOn(*group); });
  withPublicErrors(
      [&] { requireSameOnAllRanks(session->transport(), model->describe(connection.buffers)); });

  BackwardPass::Models candidates = connectedModels();
  std::erase_if(candidates, [&](const auto& other) { return other->group != model->group; });
  const std::shared_ptr<Session> previous = candidates.empty() ? nullptr : candidates[0]->session;
  // The previous one goes on counting collectives for as long as a sharded optimizer holds it.
  std::erase_if(sessions_, std::mem_fn(&std::weak_ptr<Session>::expired));
  session->succeed(previous.get(), {model, &model->replica});
  sessions_.push_back(session);

  candidates.push_back(model);
  for (const auto& candidate : candidates)
    candidate->join(session->has(candidate->replica) ? session : nullptr);
  std::erase_if(models_,
                [&](const auto& entry) { return entry.expired() || entry.lock() == model; });
  models_.push_back(model);
  model->watcher.connect(++admitted_);
  model->pendingConnection.reset();
  watchForPasses(true);
}

void Coordinator::admitLater(const std::shared_ptr<WrappedModel>& model, Connection connection) {
  TORCH_CHECK(!model->watcher.isConnected() && !model->pendingConnection,
              "gradplan: this wrapper is connected already");
  model->pendingConnection = std::move(connection);
  std::erase_if(models_, std::mem_fn(&std::weak_ptr<WrappedModel>::expired));
  models_.push_back(model);
  watchForPasses(true);
}

BackwardPass::Models Coordinator::connectedModels() const {
  BackwardPass::Models connected;
  for (const std::weak_ptr<Session>& entry : sessions_) {
    const std::shared_ptr<Session> session = entry.lock();
    for (const std::weak_ptr<WrappedModel>& known : models_) {
      if (auto model = known.lock(); session && model && model->session == session)
        connected.push_back(std::move(model));
    }
  }
  return connected;
}

void Coordinator::passCollectiveOn(const c10d::ProcessGroup& group) {
  for (const std::weak_ptr<Session>& entry : sessions_) {
    if (const auto session = entry.lock(); session && channelOf(*session).isWithin(group))
      session->passCollective();
  }
}

void Coordinator::sayGoodbye() {
  const std::unique_lock held(mutex_, std::try_to_lock);
  if (!held)
    return;
  for (const std::weak_ptr<Session>& entry : sessions_) {
    if (const auto session = entry.lock(); session && channelOf(*session).side())
      channelOf(*session).side()->sayGoodbye();
  }
}

void Coordinator::beforeForward(WrappedModel& model) {
  if (engine::GraphTask* task = engine::currentTask(); !task) {
    trainerThread_ = std::this_thread::get_id();
  } else if (engine::isOutermost(*task) && (!pass_ || pass_->id() != engine::idOf(*task))) {
    // A hook on the loss runs before the first node, and has turned gradients on.
    const at::ThreadLocalStateGuard asInNode(engine::threadLocalsOf(*task));
    notice(*task);
  }
  abandonIfFailed();
  if (model.pendingConnection)
    return;
  TORCH_CHECK(model.watcher.isConnected(), "gradplan: call connect() before the first forward");
  TORCH_CHECK(model.session, "gradplan: other ranks have dropped this wrapper, so it cannot train");
  model.session->requireInStep();
  // Running out of memory here costs one forward. In backward it would cost all ranks a round.
  if (!pass_)
    model.buffers.reserveMemory();
}

void Coordinator::afterForward(WrappedModel& model, LoggedForward forward) {
  if (engine::currentTask()) {
    model.replica.participant.noteForwardInBackward();
    return;
  }
  model.watcher.logForward(std::move(forward));
  watchForPasses(true); // It is off if another thread is in a backward pass.
}

std::unique_ptr<at::ObserverContext>
Coordinator::onBackwardNode(const at::RecordFunction& /*call*/) {
  thread_local std::optional<uint64_t> lastNoticed;
  engine::GraphTask* task = engine::currentTask();
  if (!task || std::exchange(lastNoticed, engine::idOf(*task)) == engine::idOf(*task))
    return nullptr;
  Coordinator& self = get();
  const auto held = self.lock();
  // A hook on the loss can run a whole nested pass before we have seen the one around it.
  engine::isOutermost(*task) || !self.pass_ ? self.notice(*task) : self.pass_->noticeNested(*task);
  return nullptr;
}

// Of passes that run at once on different threads, the first to involve us keeps our attention.
void Coordinator::notice(engine::GraphTask& task) {
  if (pass_ && pass_->id() == engine::idOf(task))
    return;
  abandonIfFailed();
  if (engine::isOver(task) || (pass_ && pass_->involvesUs()))
    return;
  release();
  begin(task);
}

void Coordinator::begin(engine::GraphTask& task) {
  BackwardPass::Models models = connectedModels();
  std::vector<std::shared_ptr<Session>> sessions;
  for (const auto& model : models) {
    if (!llvm::is_contained(sessions, model->session))
      sessions.push_back(model->session);
  }
  for (const std::weak_ptr<WrappedModel>& known : models_) {
    if (auto model = known.lock(); model && model->pendingConnection)
      models.push_back(std::move(model));
  }
  if (models.empty()) {
    watchForPasses(false);
    return;
  }

  pass_ = std::make_unique<BackwardPass>(task, std::move(models), std::move(sessions));
  queueLast(kCallbackGenerations);
  engine::whenOver(task, [this] {
    const auto held = lock();
    abandonIfFailed();
  });
  if (pass_) // The task may have failed on another thread by now.
    pass_->begin(task);
  watchForPasses(!pass_ || pass_->awaitsForward());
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
  if (self.pass_ && inBackward)
    self.pass_->beforeModelCollective(collective);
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

void Coordinator::queueLast(int patience) {
  const std::shared_ptr<engine::GraphTask> task = pass_->task();
  if (!task)
    return;
  pass_->callbacks.queueLast(*task, [this, patience, id = pass_->id()](size_t number) {
    const auto held = lock();
    if (!pass_ || pass_->id() != id || !pass_->callbacks.isLatest(number))
      return;
    const auto admitNow = [this](const std::shared_ptr<WrappedModel>& model) {
      if (const std::optional<Connection> connection = model->pendingConnection)
        admit(model, *connection);
    };
    pass_->finish(/*mayWait=*/patience > 0, admitNow) ? release() : queueLast(patience - 1);
  });
}

// The failed task calls this, but the trainer's thread wakes first and may get here sooner.
void Coordinator::abandonIfFailed() {
  if (!pass_)
    return;
  if (const auto task = pass_->task(); task && !engine::hasFailedOrReturned(*task))
    return;
  pass_->abandon();
  release();
}

void Coordinator::release() {
  if (const std::unique_ptr<BackwardPass> pass = std::move(pass_))
    pass->release();
  watchForPasses(true);
}

} // namespace gradplan
