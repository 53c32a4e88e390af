#include "gradplan/data_parallel.h"

#include "planner/ir/graph_text.h"
#include "planner/report/explain.h"
#include "planner/schedule/schedule_text.h"
#include "planner/trace/forward_tracer.h"
#include "runtime/torch/coordinator.h"

#include <torch/csrc/distributed/c10d/comm.hpp>

namespace gradplan {
namespace {

/// Bounds the temporary memory of a broadcast.
constexpr size_t kBroadcastBytes = size_t{250} << 20;
/// A backend that may connect all pairs at once needs longer than one that connects a few.
constexpr std::chrono::seconds kMeshTimeout(30);

/// A forked child has the parent's objects but not their threads, and would wait for those forever.
void deleteUnlessInherited(Replica* replica) {
  if (!Coordinator::isInherited(*replica))
    delete replica;
}

} // namespace

struct DataParallel::Forward::State {
  std::shared_ptr<Replica> replica;
  engine::NodeRange nodes = engine::NodeRange::startingNow();
  std::optional<ForwardTracer> tracer;
  std::optional<Stopwatch> time;
  Microseconds start = Timeline::now();
};

DataParallel::Forward::Forward(DataParallel& owner) {
  const bool isCheckpointed = engine::isInCustomForward();
  if ((!c10::GradMode::is_enabled() && !isCheckpointed) ||
      Coordinator::isInherited(*owner.replica_))
    return;
  const auto lock = Coordinator::get().lock();
  Coordinator::get().beforeForward(*owner.replica_);
  state_ = std::make_unique<State>();
  state_->replica = owner.replica_;
  state_->time = owner.replica_->startTiming();
  // Under a reentrant checkpoint we create no nodes. The checkpoint's own stands for them.
  if (isCheckpointed)
    state_->nodes = engine::NodeRange::latest();
  else if (owner.replica_->wantsTrace() && !engine::currentTask())
    state_->tracer.emplace();
}

DataParallel::Forward::~Forward() = default;

void DataParallel::Forward::finish(at::TensorList outputs) {
  const std::unique_ptr<State> state = std::move(state_);
  if (!state)
    return;
  state->nodes.endNow();
  const auto lock = Coordinator::get().lock();
  Replica& replica = *state->replica;
  if (replica.timeline && !engine::currentTask())
    replica.timeline->add("step", "forward", state->start);
  LoggedForward forward(state->nodes, outputs, replica.syncFlag);
  forward.time = std::move(state->time);
  if (forward.time)
    forward.time->stop();
  if (state->tracer)
    forward.trace = state->tracer->build(replica.model(), outputs, replica.endOfLongChain());
  Coordinator::get().afterForward(replica, std::move(forward));
}

DataParallel::DataParallel(const NamedTensors& parameters, Group group, Options options)
    : replica_(new Replica(parameters, std::move(group), std::move(options)),
               deleteUnlessInherited) {}

void DataParallel::connectWith(const SideBackendFactory& makeSideBackend,
                               const NamedTensors& buffers) {
  const auto lock = Coordinator::get().lock();
  TORCH_CHECK(!engine::currentTask(), "gradplan: cannot wrap a model during a backward pass");
  Coordinator::get().admit(replica_, {makeSideBackend, buffers});
}

void DataParallel::connectInFirstRound(SideBackendFactory makeSideBackend, NamedTensors buffers) {
  const auto lock = Coordinator::get().lock();
  Coordinator::get().admitLater(replica_, {std::move(makeSideBackend), std::move(buffers)});
}

bool DataParallel::isConnected() const {
  const auto lock = Coordinator::get().lock();
  return replica_->isConnected();
}

void DataParallel::connect(const HostBackendFactory& makeHostBackend, const NamedTensors& buffers) {
  const auto onAnyInterface = [&](const auto& store, int rank, int size, auto&&...) {
    return makeHostBackend(store, rank, size, kMeshTimeout);
  };
  connectWith(makeHostBackend ? onAnyInterface : SideBackendFactory(), buffers);
}

bool DataParallel::syncsGradients() const {
  return replica_->syncFlag;
}

void DataParallel::setSyncsGradients(bool on) {
  replica_->syncFlag = on;
}

void DataParallel::syncNextBackward() {
  const auto lock = Coordinator::get().lock();
  replica_->armNextPass();
}

void DataParallel::compressTo(at::ScalarType wireType) {
  TORCH_CHECK_VALUE(at::isFloatingType(wireType), "gradplan: cannot send gradients as ", wireType);
  const auto lock = Coordinator::get().lock();
  replica_->reconfigure([&](Options& options) { options.wireType = wireType; });
}

void DataParallel::setCommHook(CommHook hook) {
  setDeferredCommHook(defer(std::move(hook)));
}

void DataParallel::setDeferredCommHook(DeferredCommHook hook) {
  const auto lock = Coordinator::get().lock();
  replica_->reconfigure([&](Options& options) { options.deferredCommHook = std::move(hook); });
}

void DataParallel::expectUnevenInputs(std::optional<UnevenInputs> policy) {
  const auto lock = Coordinator::get().lock();
  replica_->expectUnevenInputs(std::move(policy));
  if (replica_->session)
    replica_->session->meetings().attendAll(false);
}

void DataParallel::runOutOfInputs() {
  const auto lock = Coordinator::get().lock();
  TORCH_CHECK(replica_->unevenInputs(), "gradplan: call expectUnevenInputs() on all ranks first");
  if (replica_->session)
    replica_->session->meetings().attendAll(true);
}

void DataParallel::shadowRound() {
  const auto lock = Coordinator::get().lock();
  TORCH_CHECK(replica_->isConnected(), "gradplan: call connect() before shadowRound()");
  Coordinator::get().beforeForward(*replica_);
  TORCH_CHECK(replica_->unevenInputs(), "gradplan: call expectUnevenInputs() on all ranks first");
  replica_->session->shadow();
}

Counts DataParallel::counts() const {
  const auto lock = Coordinator::get().lock();
  return replica_->counts();
}

std::optional<std::string> DataParallel::plan() const {
  const auto lock = Coordinator::get().lock();
  const auto& schedule = replica_->schedule();
  return schedule ? std::optional(print(*schedule)) : std::nullopt;
}

std::optional<std::string> DataParallel::trace() const {
  const auto lock = Coordinator::get().lock();
  const auto& graph = replica_->trace();
  return graph ? std::optional(print(*graph)) : std::nullopt;
}

std::optional<std::string> DataParallel::explain() const {
  const auto lock = Coordinator::get().lock();
  const auto& schedule = replica_->schedule();
  return schedule ? std::optional(gradplan::explain(*schedule)) : std::nullopt;
}

void DataParallel::startTimeline() {
  const auto lock = Coordinator::get().lock();
  TORCH_CHECK(!replica_->timeline, "gradplan: a timeline is being recorded already");
  replica_->timeline = std::make_shared<Timeline>();
}

std::string DataParallel::takeTimeline() {
  const auto lock = Coordinator::get().lock();
  TORCH_CHECK(replica_->timeline, "gradplan: call startTimeline() first");
  return std::exchange(replica_->timeline, nullptr)->toJson(replica_->group()->getRank());
}

std::optional<std::string>
afterOptimizerStep(int64_t optimizer, const std::function<std::vector<at::Tensor>()>& parameters) {
  const auto lock = Coordinator::get().lock();
  return Coordinator::get().afterOptimizerStep(optimizer, parameters);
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
