#include "runtime/memory/record/kernel_call.h"

#include "planner/trace/profile/kernel_work.h"
#include "runtime/memory/record/ambient_state.h"
#include "runtime/memory/record/operator_traits.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <llvm/ADT/ScopeExit.h>

#include <mutex>

namespace gradplan {
namespace {

/// Keeps other threads' segments from drawing while a shared generator is read or set back.
llvm::ManagedStatic<std::recursive_mutex> sharedGenerators;

/// A backend's settings can change between forward and backward, and with them a result's strides.
c10::Storage storageAs(const Geometry& geometry, const at::Tensor& result) {
  if (geometry.describes(result))
    return result.storage();
  TORCH_CHECK(result.sizes() == geometry.sizes, "gradplan: a recomputed operator returned shape ",
              result.sizes(), ", and in the forward ", geometry.sizes);
  const auto bytes = static_cast<int64_t>(at::detail::computeStorageNbytes(
      geometry.sizes, geometry.strides, geometry.dtype.itemsize(), geometry.offset));
  return geometry.over(at::empty({bytes}, result.options().dtype(at::kByte)).storage())
      .copy_(result)
      .storage();
}

} // namespace

Geometry::Geometry(const at::Tensor& tensor)
    : keys(tensor.key_set()), dtype(tensor.dtype()), offset(tensor.storage_offset()),
      sizes(tensor.sizes()), strides(tensor.strides()) {}

bool Geometry::describes(const at::Tensor& tensor) const {
  return tensor.dtype() == dtype && tensor.storage_offset() == offset && tensor.sizes() == sizes &&
         tensor.strides() == strides;
}

at::Tensor Geometry::over(c10::Storage storage) const {
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, dtype);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

bool isPlain(const at::Tensor& tensor) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kSpecial{
      Key::Python,        Key::Conjugate,        Key::Negative, Key::ZeroTensor,
      Key::Functionalize, Key::FuncTorchBatched, Key::Batched,  Key::FuncTorchGradWrapper,
      Key::Fake};
  return tensor.key_set().has(Key::Dense) && !tensor.key_set().has_any(kSpecial) &&
         hasPlainShape(tensor);
}

bool isNumber(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

KernelCall::KernelCall(c10::OperatorHandle op, llvm::ArrayRef<c10::IValue> arguments,
                       c10::Device device)
    : op_(std::move(op)), device_(device), hasGradMode_(c10::GradMode::is_enabled()),
      excluded_(c10::impl::tls_local_dispatch_key_set().excluded_) {
  // Never destroyed: tensors outlive statics.
  static const auto* const kPlaceholder = new at::Tensor(at::detail::empty_cpu({0}, at::kByte));
  arguments_.reserve(arguments.size());
  for (const c10::IValue& argument : arguments) {
    arguments_.push_back(mapTensors(argument, [](const at::Tensor& tensor) {
      return isNumber(tensor) ? tensor : *kPlaceholder;
    }));
  }
  if (!excluded_.has_all(c10::autocast_dispatch_keyset) && !device.is_meta())
    autocastType_ = at::autocast::get_autocast_dtype(device.type());
  // A library's operator seldom says whether it draws.
  if (device.is_meta() ||
      (isFromAten(op_.schema()) && !op_.hasTag(at::Tag::nondeterministic_seeded)))
    return;
  if (const std::optional<int> chance = op_.schema().argumentIndexWithName("dropout_p");
      chance && arguments_[*chance].isDouble() && arguments_[*chance].toDouble() == 0)
    return;
  generatorIndex_ = op_.schema().argumentIndexWithName("generator");
  generator_ = generatorIndex_ && arguments_[*generatorIndex_].isGenerator()
                   ? arguments_[*generatorIndex_].toGenerator()
                   : at::globalContext().defaultGenerator(device_);
}

// Where it can, it draws from a generator of its own, from which no other thread draws meanwhile.
void KernelCall::runFirst(llvm::function_ref<void()> call, torch::jit::Stack& stack) {
  if (!generator_.defined()) {
    call();
    return;
  }
  const std::scoped_lock lock(*sharedGenerators);
  randomState_ = cloneOf(generator_);
  if (!generatorIndex_) {
    call();
    return;
  }
  const at::Generator own = randomState_.clone();
  argumentsOf(op_.schema(), stack)[*generatorIndex_] = own;
  call();
  setState(generator_, own);
}

void KernelCall::runAgain(Values& values) const {
  llvm::SmallVector<Snapshot::Read, 4> reads;
  llvm::SmallVector<at::Tensor, 4> tensors;
  const auto rebuild = [&](const at::Tensor& placeholder) {
    if (isNumber(placeholder))
      return placeholder;
    const auto& [value, geometry, needsCopy] = operands[tensors.size()];
    const c10::Storage& storage =
        reads.emplace_back(std::static_pointer_cast<Snapshot>(values[value])).storage();
    return tensors.emplace_back(geometry.over(needsCopy ? copyOf(storage) : storage));
  };
  torch::jit::Stack stack;
  stack.reserve(arguments_.size());
  for (const c10::IValue& argument : arguments_)
    stack.push_back(mapTensors(argument, rebuild));

  const c10::impl::ExcludeDispatchKeyGuard belowAutograd(
      c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  forEachTensor(runOn(std::move(stack)),
                [&](const at::Tensor& tensor) { tensors.push_back(tensor); });
  for (const auto& [value, geometry, position] : results) {
    TORCH_CHECK(position < tensors.size(), "gradplan: ", op_.schema().name(),
                " returned fewer tensors when it was recomputed");
    if (!values[value])
      values[value] = std::make_shared<Snapshot>(storageAs(geometry, tensors[position]));
  }
}

torch::jit::Stack KernelCall::runOn(torch::jit::Stack stack) const {
  using Key = c10::DispatchKey;
  // Backward may run under vmap, which would refuse a random operator.
  constexpr c10::DispatchKeySet kTransforms{Key::VmapMode, Key::FuncTorchVmapMode,
                                            Key::FuncTorchDynamicLayerFrontMode,
                                            Key::FuncTorchDynamicLayerBackMode};
  const c10::AutoGradMode gradMode(hasGradMode_);
  const c10::AutoFwGradMode asInCustomForward(false); // How a tracer tells this from backward.
  const c10::impl::ForceDispatchKeyGuard autocast(
      c10::impl::tls_local_dispatch_key_set().included_ - kTransforms,
      excluded_ | c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  at::ScalarType outerType = at::ScalarType::Undefined;
  if (autocastType_ != at::ScalarType::Undefined) {
    outerType = at::autocast::get_autocast_dtype(device_.type());
    at::autocast::set_autocast_dtype(device_.type(), autocastType_);
  }
  const caffe2::TypeMeta outerDefault = c10::get_default_dtype();
  if (outerDefault != defaultType_) // Lightning sets it for the forward alone.
    c10::set_default_dtype(defaultType_);
  std::unique_lock<std::recursive_mutex> lock;
  at::Generator present;
  if (generatorIndex_) {
    stack[*generatorIndex_] = randomState_.clone();
  } else if (generator_.defined()) {
    lock = std::unique_lock(*sharedGenerators);
    present = cloneOf(generator_);
    setState(generator_, randomState_);
  }
  const auto restore = llvm::make_scope_exit([&] {
    if (outerDefault != defaultType_)
      c10::set_default_dtype(outerDefault);
    if (present.defined())
      setState(generator_, present);
    if (outerType != at::ScalarType::Undefined)
      at::autocast::set_autocast_dtype(device_.type(), outerType);
  });
  const c10::OptionalDeviceGuard onDevice(device_.is_meta() ? std::nullopt
                                                            : std::optional(device_));
  op_.callBoxed(stack);
  return stack;
}

} // namespace gradplan
