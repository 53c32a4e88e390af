#include "gradplan/data_parallel.h"

#include "planner/cost/cost_model.h"
#include "planner/ir/text/graph_text.h"
#include "planner/ir/text/schedule_text.h"
#include "planner/report/explain.h"
#include "planner/trace/forward_tracer.h"
#include "runtime/api/coordinator.h"
#include "runtime/device/streams.h"
#include "runtime/memory/budget.h"

#include <torch/csrc/distributed/c10d/comm.hpp>

namespace gradplan {
namespace {

/// Bounds the temporary memory of a broadcast.
constexpr size_t kBroadcastBytes = size_t{250} << 20;

/// The trainer's collectives in these belong to the round, and are not the model's.
template <typename... Arguments>
std::function<void(Arguments...)> asPartOfRound(std::function<void(Arguments...)> step) {
  if (!step)
    return nullptr;
  return [step = std::move(step)](Arguments... arguments) {
    const OwnCollectives own;
    const at::NoGradGuard noGrad;
    step(arguments...);
  };
}

JoinPolicy joinPolicyOf(UnevenInputs policy) {
  return {policy.countsIdleRanks, asPartOfRound(std::move(policy.announceRound)),
          asPartOfRound(std::move(policy.afterRound))};
}

std::shared_ptr<Budget> makeBudget(const NamedTensors& parameters, const Options& options) {
  if (!options.memoryBudget)
    return nullptr;
  return std::make_shared<Budget>(
      std::visit([](const auto& size) { return c10::str(size); }, *options.memoryBudget),
      parameters, NamedTensors());
}

} // namespace

struct DataParallel::Forward::State {
  std::shared_ptr<WrappedModel> model;
  engine::NodeRange nodes = engine::NodeRange::startingNow();
  std::optional<ForwardTracer> tracer;
  std::shared_ptr<DeviceStopwatch> time;
  Microseconds start = Timeline::now();
  std::optional<Budget::Scope> budget;
};

DataParallel::Forward::Forward(DataParallel& owner) {
  const bool isCheckpointed = engine::isInCustomForward();
  if ((!c10::GradMode::is_enabled() && !isCheckpointed) || Coordinator::isInherited(*owner.model_))
    return;
  TORCH_CHECK_NOT_IMPLEMENTED(!isCapturing(currentStream(owner.model_->model.device())),
                              "gradplan does not support CUDA graph capture. A replay would skip "
                              "the hooks that guard the plan.");
  const auto lock = Coordinator::get().lock();
  Coordinator::get().beforeForward(*owner.model_);
  owner.model_->adoptLateParameters();
  state_ = std::make_unique<State>();
  state_->model = owner.model_;
  if (owner.budget_) {
    if (const std::optional<std::string> warning = owner.budget_->beginForward()) {
      TORCH_WARN(*warning);
    }
    state_->budget.emplace(*owner.budget_);
  }
  state_->time = owner.model_->watcher.startTiming();
  // Under a reentrant checkpoint we create no nodes. The checkpoint's own stands for them.
  if (isCheckpointed)
    state_->nodes = engine::NodeRange::latest();
  else if (owner.model_->replica.plans.wantsTrace() && !engine::currentTask())
    state_->tracer.emplace();
}

DataParallel::Forward::~Forward() = default;

void DataParallel::Forward::finish(at::TensorList outputs) {
  const std::unique_ptr<State> state = std::move(state_);
  if (!state)
    return;
  state->nodes.endNow();
  const auto lock = Coordinator::get().lock();
  WrappedModel& model = *state->model;
  if (model.timeline() && !engine::currentTask())
    model.timeline()->add("step", "forward", state->start);
  LoggedForward forward(state->nodes, outputs, model.replica.participant.syncFlag);
  forward.time = std::move(state->time);
  if (forward.time)
    forward.time->stop();
  if (state->tracer)
    forward.trace = state->tracer->build(model.model, outputs, model.watcher.endOfLongChain());
  Coordinator::get().afterForward(model, std::move(forward));
}

DataParallel::DataParallel(const NamedTensors& parameters, Group group, const Options& options)
    : budget_(makeBudget(parameters, options)),
      model_(Coordinator::wrap(parameters, std::move(group), options)) {
  if (budget_)
    model_->useBudget(budget_);
}

void DataParallel::connectWith(const SideBackendFactory& makeSideBackend,
                               const NamedTensors& buffers) {
  const auto lock = Coordinator::get().lock();
  TORCH_CHECK(!engine::currentTask(), "gradplan: cannot wrap a model during a backward pass");
  if (budget_)
    budget_->addBuffers(buffers);
  Coordinator::get().admit(model_, {makeSideBackend, buffers});
}

void DataParallel::connectInFirstRound(SideBackendFactory makeSideBackend, NamedTensors buffers) {
  const auto lock = Coordinator::get().lock();
  Coordinator::get().admitLater(model_, {std::move(makeSideBackend), std::move(buffers)});
}

bool DataParallel::isConnected() const {
  const auto lock = Coordinator::get().lock();
  return model_->watcher.isConnected();
}

void DataParallel::watchParameters(ParameterLister lister) {
  const auto lock = Coordinator::get().lock();
  model_->late.lister = std::move(lister);
}

std::vector<at::Tensor> DataParallel::parameters() const {
  const auto lock = Coordinator::get().lock();
  return model_->model.tensors();
}

bool DataParallel::syncsGradients() const {
  return model_->replica.participant.syncFlag;
}

void DataParallel::setSyncsGradients(bool on) {
  model_->replica.participant.syncFlag = on;
}

void DataParallel::syncNextBackward() {
  const auto lock = Coordinator::get().lock();
  model_->replica.participant.armNextPass();
}

void DataParallel::compressTo(at::ScalarType wireType) {
  TORCH_CHECK_VALUE(at::isFloatingType(wireType), "gradplan: cannot send gradients as ", wireType);
  const auto lock = Coordinator::get().lock();
  model_->reconfigure([&](BufferSettings& settings) { settings.wireType = wireType; });
}

void DataParallel::setDeferredCommHook(DeferredCommHook hook) {
  const auto lock = Coordinator::get().lock();
  model_->reconfigure([&](BufferSettings& settings) { settings.commHook = std::move(hook); });
}

void DataParallel::expectUnevenInputs(std::optional<UnevenInputs> policy) {
  const auto lock = Coordinator::get().lock();
  if (policy)
    model_->adoptLateParameters();
  model_->replica.setJoinPolicy(policy ? std::optional(joinPolicyOf(std::move(*policy)))
                                       : std::nullopt);
  if (model_->session)
    model_->session->attendAll(false);
}

void DataParallel::runOutOfInputs() {
  const auto lock = Coordinator::get().lock();
  TORCH_CHECK(model_->replica.joinPolicy(),
              "gradplan: call expectUnevenInputs() on all ranks first");
  if (model_->session)
    model_->session->attendAll(true);
}

void DataParallel::shadowRound() {
  const auto lock = Coordinator::get().lock();
  TORCH_CHECK(model_->watcher.isConnected(), "gradplan: call connect() before shadowRound()");
  Coordinator::get().beforeForward(*model_);
  TORCH_CHECK(model_->replica.joinPolicy(),
              "gradplan: call expectUnevenInputs() on all ranks first");
  for (const auto& model : Coordinator::get().connectedModels())
    model->late.refresh();
  const at::NoGradGuard noGrad;
  model_->session->shadow();
}

Counts DataParallel::counts() const {
  const auto lock = Coordinator::get().lock();
  const RoundCounts& counts = model_->replica.counts();
  return {.rounds = counts.rounds,
          .bucketsLaunched = counts.bucketsLaunched,
          .bucketsOverlapped = counts.bucketsOverlapped,
          .repairs = counts.repairs,
          .bytes = model_->buffers.bytesSent(),
          .plans = model_->replica.plans.plansMade()};
}

std::optional<std::string> DataParallel::plan() const {
  const auto lock = Coordinator::get().lock();
  const auto& schedule = model_->replica.plans.schedule();
  return schedule ? std::optional(print(*schedule)) : std::nullopt;
}

std::optional<std::string> DataParallel::trace() const {
  const auto lock = Coordinator::get().lock();
  const auto& graph = model_->replica.plans.trace();
  return graph ? std::optional(print(*graph)) : std::nullopt;
}

std::optional<std::string> DataParallel::explain() const {
  const auto lock = Coordinator::get().lock();
  const auto& schedule = model_->replica.plans.schedule();
  if (!schedule)
    return std::nullopt;
  std::string text = gradplan::explain(*schedule, predict(*schedule));
  for (const std::string& words : model_->wholeOptimizers)
    text += '\n' + words + '\n';
  return text + (budget_ ? '\n' + budget_->explain() : "");
}

std::optional<AuditResult> DataParallel::audit() const {
  const auto lock = Coordinator::get().lock();
  const Audit* audit = model_->replica.audit.get();
  if (!audit)
    return std::nullopt;
  return AuditResult{audit->isOver(), audit->hasFailed(), audit->verdict(),
                     audit->hasPassedARound()};
}

RunSummary DataParallel::summarize(std::string modelName, bool findUnusedParameters,
                                   bool staticGraph) const {
  const DdpSetting dynamic = findUnusedParameters ? DdpSetting::FindUnused : DdpSetting::Default;
  const auto lock = Coordinator::get().lock();
  const RunRecord run =
      model_->record(std::move(modelName), staticGraph ? DdpSetting::StaticGraph : dynamic);
  return {runInWords(run), runAsJson(run)};
}

void DataParallel::startTimeline() {
  const auto lock = Coordinator::get().lock();
  model_->startTimeline();
}

std::string DataParallel::takeTimeline() {
  const auto lock = Coordinator::get().lock();
  return model_->takeTimeline()->toJson(model_->group->getRank());
}

// An optimizer can span wrappers that take turns, or one that has been replaced. A round of any
// of them counts.
std::optional<std::string>
afterOptimizerStep(int64_t optimizer, const std::function<std::vector<at::Tensor>()>& parameters) {
  const auto lock = Coordinator::get().lock();
  BackwardPass::Models suspects;
  BackwardPass::Models others;
  for (auto& model : Coordinator::get().connectedModels()) {
    model->replica.memory.noteUpdate();
    const bool isSuspect =
        model->group->getSize() > 1 && model->replica.noteOptimizerStep(optimizer);
    (isSuspect ? suspects : others).push_back(std::move(model));
  }
  if (suspects.empty())
    return std::nullopt;

  const std::vector<at::Tensor> stepped = parameters();
  if (llvm::any_of(others,
                   [&](const auto& other) { return !other->model.findAll(stepped).empty(); }))
    return std::nullopt;
  for (const auto& suspect : suspects) {
    if (auto complaint = suspect->replica.complainOfStep(suspect->model.findAll(stepped)))
      return complaint;
  }
  return std::nullopt;
}

void setInterruptCheck(void (*check)()) {
  useInterruptCheck(check);
}

void sayGoodbye() {
  Coordinator::get().sayGoodbye();
}

void copyFromRank(const Group& group, at::TensorList tensors, int source) {
  // An alias with its own version counter hides the write from autograd's check of saved tensors.
  // A Python subclass may implement only the operators that DDP's broadcast comes down to.
  std::vector<at::Tensor> aliases;
  bool hasSubclass = false;
  for (const at::Tensor& tensor : tensors) {
    const bool isSubclass = tensor.unsafeGetTensorImpl()->is_python_dispatch();
    hasSubclass |= isSubclass;
    if (tensor.numel() > 0)
      aliases.push_back(isSubclass ? tensor.detach() : tensor.variable_data());
  }
  std::optional<at::AutoDispatchBelowADInplaceOrView> untracked;
  if (!hasSubclass)
    untracked.emplace();
  if (!aliases.empty())
    c10d::broadcast_coalesced(group, aliases, kBroadcastBytes, source);
}

} // namespace gradplan
