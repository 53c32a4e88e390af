#include "runtime/memory/inspector.h"

#include "planner/cost/devices.h"
#include "planner/trace/profile/kernel_work.h"

#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>

namespace gradplan {
namespace {

thread_local Inspector* inspecting = nullptr;

std::vector<at::Tensor> plainTensors(llvm::ArrayRef<c10::IValue> values) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& value : values) {
    forEachTensor(value, [&](const at::Tensor& tensor) {
      if (hasPlainShape(tensor))
        tensors.push_back(tensor);
    });
  }
  return tensors;
}

} // namespace

struct Inspector::Running : at::ObserverContext {
  /// Only for a kernel, which is the outermost operator that is no composition of others.
  std::optional<c10::OperatorHandle> op;
  std::vector<c10::IValue> arguments;
};

Inspector::Inspector(c10::Device device)
    : device_(device), prices_(llvm::cantFail(parseDevice(device.is_cpu() ? "cpu" : kUsualDevice))),
      outer_(std::exchange(inspecting, this)),
      callback_(at::addThreadLocalCallback(at::RecordFunctionCallback(onStart, onEnd)
                                               .needsInputs(true)
                                               .needsOutputs(true)
                                               .scopes({at::RecordScope::FUNCTION}))),
      cachedCasts_(at::autocast::is_autocast_cache_enabled()) {
  // A cast that autocast keeps would look like a leak. With gradients on, leaks do not matter.
  at::autocast::set_autocast_cache_enabled(cachedCasts_ && c10::GradMode::is_enabled());
}

Inspector::~Inspector() {
  at::autocast::set_autocast_cache_enabled(cachedCasts_);
  at::removeCallback(callback_);
  inspecting = outer_;
}

Effects Inspector::finish(at::TensorList outputs, at::TensorList buffers) {
  for (const c10::StorageImpl* storage : activations_.changed()) {
    const bool isBuffer = llvm::any_of(buffers, [&](const at::Tensor& buffer) {
      return buffer.has_storage() && buffer.storage().unsafeGetStorageImpl() == storage;
    });
    (isBuffer ? effects_.changesBuffers : effects_.changesOthers) = true;
  }
  effects_.leaks = activations_.anyOutlives(outputs);
  return effects_;
}

std::unique_ptr<at::ObserverContext> Inspector::onStart(const at::RecordFunction& call) {
  const std::optional<c10::OperatorName> name = call.operator_name();
  if (!inspecting || !name)
    return nullptr;
  Inspector& self = *inspecting;
  self.effects_.hasCollectives |= llvm::StringRef(name->name).contains("c10d");
  if (self.depth_++ == 0)
    self.noteInputs(call);
  self.activations_.noteWrites(call);

  auto running = std::make_unique<Running>();
  if (const auto op = c10::Dispatcher::singleton().findSchema(*name);
      op && !isComposite(*op) && !std::exchange(self.isInKernel_, true)) {
    running->op = op;
    running->arguments.assign(call.inputs().begin(), call.inputs().end());
  }
  return running;
}

void Inspector::onEnd(const at::RecordFunction& call, at::ObserverContext* context) {
  if (!inspecting || !context)
    return;
  Inspector& self = *inspecting;
  self.depth_ -= 1;
  self.activations_.noteOutputs(call);
  const std::optional<c10::OperatorHandle>& op = static_cast<Running*>(context)->op;
  const std::vector<c10::IValue>& arguments = static_cast<Running*>(context)->arguments;
  if (!op)
    return;
  self.isInKernel_ = false;
  if (call.outputs().size() != op->schema().returns().size()) // It has thrown.
    return;
  if (const std::optional<Kernel> kernel = kernelOf(
          {op->schema(), arguments, plainTensors(arguments), plainTensors(call.outputs())}))
    self.effects_.time += kernelTime(self.prices_, *kernel);
}

void Inspector::noteInputs(const at::RecordFunction& call) {
  for (const c10::IValue& input : call.inputs()) {
    effects_.hasOwnGenerator |= input.isGenerator();
    forEachTensor(input, [&](const at::Tensor& tensor) {
      effects_.usesOtherDevice |=
          tensor.defined() && !tensor.is_cpu() && !tensor.is_meta() && tensor.device() != device_;
      if (!activations_.knows(tensor))
        effects_.reads.add(tensor);
    });
  }
  activations_.noteInputs(call);
}

} // namespace gradplan
