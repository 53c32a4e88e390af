#include "planner/trace/profile/meta_device.h"

#include "planner/trace/profile/attention.h"
#include "planner/trace/values.h"

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>
#include <llvm/ADT/StringSet.h>
#include <torch/library.h>

namespace gradplan {
namespace {

/// Like any autocast key it comes before autograd, and no backend of ours uses it.
constexpr c10::DispatchKey kKey = c10::DispatchKey::AutocastIPU;

/// The engine runs the backward of meta tensors on the thread that calls it.
thread_local MetaDevice* acting = nullptr;

std::optional<c10::DeviceType> deviceOf(llvm::ArrayRef<c10::IValue> inputs) {
  std::optional<c10::DeviceType> type;
  forEachTensor(inputs, [&](const at::Tensor& tensor) {
    if (!type || !tensor.is_cpu()) // A number may come as a tensor on the CPU.
      type = tensor.device().type();
  });
  return type;
}

/// A GPU keeps a mask of bytes, where a CPU keeps one of the input's type.
std::optional<at::Tensor> fusedDropout(llvm::ArrayRef<c10::IValue> arguments) {
  const double chance = arguments[1].toDouble();
  if (!arguments[2].toBool() || chance <= 0 || chance >= 1)
    return std::nullopt;
  return std::get<0>(at::native_dropout(arguments[0].toTensor(), chance, /*train=*/true));
}

/// The type that autocast gives the arguments of this call, if it casts them.
std::optional<at::ScalarType> autocastType(const c10::OperatorHandle& op,
                                           llvm::ArrayRef<c10::IValue> arguments, bool asCpu) {
  // torch's header has the lists for a GPU.
#define GRADPLAN_NAME_OF(OP, ...) ("aten::" #OP),
  static const llvm::StringSet<> kLower{AT_FORALL_LOWER_PRECISION_FP(GRADPLAN_NAME_OF)};
  static const llvm::StringSet<> kWidest{AT_FORALL_PROMOTE(GRADPLAN_NAME_OF)};
  static const llvm::StringSet<> kFloat{AT_FORALL_FP32(GRADPLAN_NAME_OF)
                                            AT_FORALL_FP32_SET_OPT_DTYPE(GRADPLAN_NAME_OF)};
#undef GRADPLAN_NAME_OF
  static const llvm::StringSet<> kWidestOnCpu{"aten::cat", "aten::stack", "aten::index_copy"};

  const std::string& name = op.schema().name();
  if (!at::autocast::is_autocast_enabled(at::kCPU) || op.schema().is_mutable() ||
      (asCpu && !op.hasKernelForDispatchKey(c10::DispatchKey::AutocastCPU)))
    return std::nullopt;
  at::ScalarType type = at::autocast::get_autocast_dtype(at::kCPU);
  if (kLower.contains(name))
    return type;
  if (!(asCpu ? kWidestOnCpu : kWidest).contains(name))
    return asCpu || kFloat.contains(name) ? std::optional(at::kFloat) : std::nullopt;
  forEachTensor(arguments, [&](const at::Tensor& tensor) {
    type = tensor.scalar_type() == at::kFloat ? at::kFloat : type;
  });
  return type;
}

void setIntercepting(bool isOn) {
  c10::impl::tls_set_dispatch_key_included(kKey, isOn);
  c10::impl::tls_set_dispatch_key_excluded(kKey, !isOn);
}

} // namespace

MetaDevice::MetaDevice(int capability) : capability_(capability) {
  [[maybe_unused]] static const torch::Library kFallback = [] {
    torch::Library library(torch::Library::IMPL, "_", kKey, __FILE__, __LINE__);
    library.fallback(torch::CppFunction::makeFromBoxedFunction<&intercept>());
    return library;
  }();
  acting = this;
  setIntercepting(true);
}

MetaDevice::~MetaDevice() {
  setIntercepting(false);
  acting = nullptr;
}

void MetaDevice::intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                           torch::jit::Stack* stack) {
  const auto arguments = argumentsOf(op.schema(), *stack);
  std::optional<at::Tensor> result;
  if (acting && deviceOf(arguments) == at::kMeta) {
    // As autocast does, it keeps the casts of trainable weights until its outermost region ends.
    at::autocast::increment_nesting(); // Only a change tells the depth.
    if (at::autocast::decrement_nesting() == 0)
      acting->casts_.clear();
    if (const auto type = autocastType(op, arguments, acting->isCpu())) {
      acting->callWithCasts(op, *stack, *type);
      return;
    }
    if (op.schema().name() == "aten::scaled_dot_product_attention") {
      result = Attention(arguments).runFused(acting->capability_);
      acting->attendedInBfloat16_ |= arguments[0].toTensor().scalar_type() == at::kBFloat16;
    } else if (op.schema().name() == "aten::dropout" && !acting->isCpu()) {
      result = fusedDropout(arguments);
    }
  }
  if (!result) {
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey), stack);
    return;
  }
  torch::jit::drop(*stack, arguments.size());
  stack->emplace_back(std::move(*result));
}

void MetaDevice::callWithCasts(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                               at::ScalarType type) {
  const auto arguments = argumentsOf(op.schema(), stack);
  const c10::impl::ExcludeDispatchKeyGuard noAutocast(c10::DispatchKey::AutocastCPU);
  // A call that names its type gets no casts.
  if (const auto named = op.schema().argumentIndexWithName("dtype");
      !named || arguments[*named].isNone()) {
    for (c10::IValue& argument : arguments)
      argument = mapTensors(argument, [&](const at::Tensor& tensor) { return cast(tensor, type); });
  }
  op.callBoxed(stack);
}

at::Tensor MetaDevice::cast(const at::Tensor& tensor, at::ScalarType type) {
  const bool isEligible =
      tensor.is_meta() && tensor.is_floating_point() && tensor.scalar_type() != at::kDouble;
  if (!isEligible || tensor.scalar_type() == type)
    return tensor;
  const bool isWeight = tensor.scalar_type() == at::kFloat && tensor.requires_grad() &&
                        tensor.is_leaf() && !tensor.is_view();
  if (!isWeight || !at::autocast::is_autocast_cache_enabled())
    return tensor.to(type);
  if (const auto known = casts_.find(tensor.unsafeGetTensorImpl()); known != casts_.end())
    return known->second.second;
  const c10::AutoGradMode withGradient(true); // A later use may need one.
  const at::Tensor result = tensor.to(type);
  casts_.try_emplace(tensor.unsafeGetTensorImpl(), tensor, result);
  return result;
}

bool isCalledAgainByAutocast(const c10::OperatorHandle& op, llvm::ArrayRef<c10::IValue> inputs) {
  const c10::DeviceType type = deviceOf(inputs).value_or(at::kCPU);
  if (type == at::kMeta)
    return acting && autocastType(op, inputs, acting->isCpu());
  return (type == at::kCPU || type == at::kCUDA) && at::autocast::is_autocast_enabled(type) &&
         op.hasKernelForDispatchKey(at::autocast::get_autocast_dispatch_key_from_device_type(type));
}

} // namespace gradplan
