// A kernel is the outermost operator that is not just a composition of others. What it calls is its
// own affair, and differs between the meta device and a real one.

#include "planner/trace/profile/profiler.h"

#include "planner/trace/profile/meta_device.h"
#include "planner/trace/values.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <mutex>
#include <pthread.h>

namespace gradplan {
namespace {

std::mutex profilingMutex;
Profiler* profiling = nullptr;

void forgetParentsProfiler() {
  std::construct_at(&profilingMutex);
  profiling = nullptr;
}

thread_local bool isInKernel = false;
/// The task of the innermost backward node that this thread is running.
thread_local const engine::GraphTask* nodeOpenIn = nullptr;

struct RunningNode : at::ObserverContext {
  const engine::GraphTask* outer = std::exchange(nodeOpenIn, engine::currentTask());
};

Stage currentStage() {
  if (!engine::currentTask())
    return Stage::Forward;
  return c10::GradMode::is_enabled() || engine::isInCustomForward() ? Stage::Recompute
                                                                    : Stage::Backward;
}

/// Between nodes, the engine adds up the gradients of a tensor that was used twice. It does so in
/// place where it can, but never on the meta device.
bool isSumOfGradients(const at::RecordFunction& call) {
  if (engine::currentTask() == nodeOpenIn || llvm::StringRef(call.name()) != "aten::add")
    return false;
  const at::Tensor& sum = call.inputs().front().toTensor();
  return !c10::GradMode::is_enabled() && sum.has_storage() && sum.storage().use_count() == 1 &&
         sum.is_non_overlapping_and_dense();
}

} // namespace

struct Profiler::Running : at::ObserverContext {
  Running(c10::OperatorHandle op, const at::RecordFunction& call)
      : op(std::move(op)), arguments(call.inputs().begin(), call.inputs().end()),
        isInPlaceOnDevice(isSumOfGradients(call)) {}

  c10::OperatorHandle op;
  std::vector<c10::IValue> arguments;
  bool isInPlaceOnDevice;
};

Profiler::Profiler(const Model& model, at::TensorList buffers, bool asCpu)
    : model_(model), asCpu_(asCpu) {
  std::vector<at::Tensor> weights = buffers.vec();
  for (ParameterId id = 0; id < model.size(); ++id)
    weights.push_back(model.tensor(id));
  for (const at::Tensor& weight : weights) {
    if (isOnDevice(weight))
      allocations_.addWeight(weight);
  }
  [[maybe_unused]] static const int once = pthread_atfork(nullptr, nullptr, forgetParentsProfiler);
  const std::scoped_lock lock(profilingMutex);
  TORCH_CHECK(!profiling, "gradplan: another step is being traced");
  profiling = this;
  callback_ = at::addGlobalCallback(
      at::RecordFunctionCallback(onStart, onEnd)
          .needsInputs(true)
          .needsOutputs(true)
          .scopes({at::RecordScope::FUNCTION, at::RecordScope::BACKWARD_FUNCTION}));
}

Profiler::~Profiler() {
  const std::scoped_lock lock(profilingMutex);
  profiling = nullptr;
  at::removeCallback(callback_);
}

void Profiler::enterModule(std::string name) {
  const std::scoped_lock lock(profilingMutex);
  modules_.enter(std::move(name));
}

void Profiler::leaveModule() {
  const std::scoped_lock lock(profilingMutex);
  modules_.leave();
}

std::optional<uint32_t> Profiler::position() {
  const std::scoped_lock lock(profilingMutex);
  return profiling ? std::optional(profiling->kernels()) : std::nullopt;
}

void Profiler::noteReplay(const Tape& tape, std::string module, uint32_t recordedAt) {
  const std::scoped_lock lock(profilingMutex);
  if (!profiling)
    return;
  std::vector<Tape>& tapes = profiling->tapes_;
  const uint32_t index = llvm::find(tapes, tape) - tapes.begin();
  if (index == tapes.size())
    tapes.push_back(tape);
  profiling->replays_.push_back({std::move(module), index, recordedAt, profiling->kernels()});
}

Profile Profiler::profile() {
  const std::scoped_lock lock(profilingMutex);
  allocations_.collect(count_);
  return {.job = {.weights = allocations_.weightBytes()},
          .kernels = kernels_,
          .allocations = allocations_.list(),
          .tapes = tapes_,
          .replays = replays_};
}

std::unique_ptr<at::ObserverContext> Profiler::onStart(const at::RecordFunction& call) {
  if (isInKernel)
    return nullptr;
  if (call.scope() == at::RecordScope::BACKWARD_FUNCTION)
    return std::make_unique<RunningNode>();
  const std::optional<c10::OperatorName> name = call.operator_name();
  const auto op = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
  if (!op || isComposite(*op) || isCalledAgainByAutocast(*op, call.inputs()))
    return nullptr;
  isInKernel = true;
  return std::make_unique<Running>(*op, call);
}

void Profiler::onEnd(const at::RecordFunction& call, at::ObserverContext* context) {
  if (!context)
    return;
  const std::scoped_lock lock(profilingMutex);
  if (call.scope() == at::RecordScope::BACKWARD_FUNCTION) {
    nodeOpenIn = static_cast<RunningNode*>(context)->outer;
    if (profiling)
      profiling->noteGradient(engine::accumulatedLeaf(torch::autograd::get_current_node().get()));
    return;
  }
  isInKernel = false;
  const auto& running = *static_cast<Running*>(context);
  const c10::FunctionSchema& schema = running.op.schema();
  // A non-reentrant checkpoint ends its recompute by throwing from an operator.
  if (profiling && call.outputs().size() == schema.returns().size())
    profiling->record({schema, running.arguments, profiling->tensorsOnDevice(running.arguments),
                       profiling->tensorsOnDevice(call.outputs())},
                      running);
}

void Profiler::record(const OperatorCall& call, const Running& running) {
  const uint32_t now = count_;
  for (const at::Tensor& input : call.in)
    allocations_.noteInput(input, now);
  for (const at::Tensor& output : call.out)
    allocations_.noteOutput(output, now);
  std::optional<Kernel> kernel = kernelOf(call);
  if (!kernel)
    return;
  allocations_.collect(now);
  allocations_.noteWorkspace(workspaceOf(call, asCpu_ || model_.device().is_cpu()), now);
  if (running.isInPlaceOnDevice && !call.in.empty())
    allocations_.noteReusable(call.in.front(), now);
  kernel->site.stage = currentStage();
  kernel->site.module = modules_.current();
  kernels_.push_back(std::move(*kernel));
  count_ += 1;
}

void Profiler::noteGradient(Leaf leaf) {
  if (const std::optional<ParameterId> id = model_.find(leaf)) {
    if (const at::Tensor& gradient = model_.tensor(*id).grad(); isOnDevice(gradient))
      allocations_.noteGradient(gradient, count_);
  }
}

bool Profiler::isOnDevice(const at::Tensor& tensor) const {
  return hasPlainShape(tensor) && tensor.device().type() == model_.device().type();
}

std::vector<at::Tensor> Profiler::tensorsOnDevice(llvm::ArrayRef<c10::IValue> values) const {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& value : values) {
    forEachTensor(value, [&](const at::Tensor& tensor) {
      if (isOnDevice(tensor))
        tensors.push_back(tensor);
    });
  }
  return tensors;
}

} // namespace gradplan
