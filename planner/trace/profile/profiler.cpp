// A kernel is the outermost operator that is not just a composition of others. What it calls is its
// own affair, and differs between the meta device and a real one.

#include "planner/trace/profile/profiler.h"

#include "planner/trace/profile/meta_device.h"

namespace gradplan {
namespace {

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

struct RunningKernel : at::ObserverContext {
  RunningKernel(c10::OperatorHandle op, const at::RecordFunction& call)
      : op(std::move(op)), arguments(inputsOf(call).vec()),
        isInPlaceOnDevice(isSumOfGradients(call)) {}

  c10::OperatorHandle op;
  std::vector<c10::IValue> arguments;
  bool isInPlaceOnDevice;
};

} // namespace

Profiler::Profiler(const Model& model, at::TensorList buffers, bool asCpu)
    : model_(model), asCpu_(asCpu) {
  std::vector<at::Tensor> weights = buffers.vec();
  llvm::append_range(weights, model.tensors());
  for (const at::Tensor& weight : weights) {
    if (isOnDevice(weight))
      allocations_.addWeight(weight);
  }
  active_.listen(at::RecordFunctionCallback(onStart, onEnd)
                     .needsInputs(true)
                     .needsOutputs(true)
                     .scopes({at::RecordScope::FUNCTION, at::RecordScope::BACKWARD_FUNCTION}));
}

void Profiler::enterModule(std::string name) {
  const std::scoped_lock lock(Active::mutex);
  modules_.enter(std::move(name));
}

void Profiler::leaveModule() {
  const std::scoped_lock lock(Active::mutex);
  modules_.leave();
}

std::function<void()> Profiler::noteSegment(const Tape& tape, const std::string& module) {
  const std::scoped_lock lock(Active::mutex);
  if (!Active::current)
    return nullptr;
  return [tape, module, recordedAt = Active::current->kernels()] {
    const std::scoped_lock later(Active::mutex);
    if (Profiler* self = Active::current) {
      const uint32_t index = llvm::find(self->tapes_, tape) - self->tapes_.begin();
      if (index == self->tapes_.size())
        self->tapes_.push_back(tape);
      self->replays_.push_back({module, index, recordedAt, self->kernels()});
    }
  };
}

Profile Profiler::profile() {
  const std::scoped_lock lock(Active::mutex);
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
  if (!op || isComposite(*op) || isCalledAgainByAutocast(*op, inputsOf(call)))
    return nullptr;
  isInKernel = true;
  return std::make_unique<RunningKernel>(*op, call);
}

void Profiler::onEnd(const at::RecordFunction& call, at::ObserverContext* context) {
  if (!context)
    return;
  const std::scoped_lock lock(Active::mutex);
  Profiler* profiling = Active::current;
  if (call.scope() == at::RecordScope::BACKWARD_FUNCTION) {
    nodeOpenIn = static_cast<RunningNode*>(context)->outer;
    if (profiling)
      profiling->noteGradient(engine::accumulatedLeaf(torch::autograd::get_current_node().get()));
    return;
  }
  isInKernel = false;
  const auto& running = *static_cast<RunningKernel*>(context);
  const c10::FunctionSchema& schema = running.op.schema();
  // A non-reentrant checkpoint ends its recompute by throwing from an operator.
  if (profiling && call.outputs().size() == schema.returns().size())
    profiling->record({schema, running.arguments, profiling->tensorsOnDevice(running.arguments),
                       profiling->tensorsOnDevice(call.outputs())},
                      running.isInPlaceOnDevice);
}

void Profiler::record(const OperatorCall& call, bool isInPlaceOnDevice) {
  const uint32_t now = count_;
  for (const at::Tensor& input : call.in)
    allocations_.note(input, now, /*isInput=*/true);
  for (const at::Tensor& output : call.out)
    allocations_.note(output, now, /*isInput=*/false);
  std::optional<Kernel> kernel = kernelOf(call);
  if (!kernel)
    return;
  allocations_.collect(now);
  allocations_.noteWorkspace(workspaceOf(call, asCpu_ || model_.device().is_cpu()), now);
  if (isInPlaceOnDevice && !call.in.empty()) {
    if (Allocations::Block* block = allocations_.note(call.in.front(), now, /*isInput=*/true))
      block->reusedAt = now;
  }
  kernel->site.stage = currentStage();
  kernel->site.module = modules_.current();
  kernels_.push_back(std::move(*kernel));
  count_ += 1;
}

void Profiler::noteGradient(Leaf leaf) {
  const std::optional<ParameterId> id = model_.find(leaf);
  if (!id || !isOnDevice(model_.tensor(*id).grad()))
    return;
  if (auto* block = allocations_.note(model_.tensor(*id).grad(), count_, /*isInput=*/true))
    block->gradientAt = block->gradientAt.value_or(count_);
}

bool Profiler::isOnDevice(const at::Tensor& tensor) const {
  return hasPlainShape(tensor) && tensor.device().type() == model_.device().type();
}

std::vector<at::Tensor> Profiler::tensorsOnDevice(llvm::ArrayRef<c10::IValue> values) const {
  std::vector<at::Tensor> tensors;
  forEachTensor(values, [&](const at::Tensor& tensor) {
    if (isOnDevice(tensor))
      tensors.push_back(tensor);
  });
  return tensors;
}

} // namespace gradplan
