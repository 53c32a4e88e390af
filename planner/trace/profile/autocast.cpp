#include "planner/trace/profile/autocast.h"

#include "planner/trace/values.h"

#include <ATen/autocast_mode.h>
#include <llvm/ADT/StringSet.h>

namespace gradplan {
namespace {

bool isEligible(const at::Tensor& tensor) {
  return tensor.is_meta() && tensor.is_floating_point() && tensor.scalar_type() != at::kDouble;
}

} // namespace

MetaAutocast::Policy MetaAutocast::policyFor(const c10::OperatorHandle& op) const {
  // torch's header has the lists for a GPU.
#define GRADPLAN_NAME_OF(OP, ...) ("aten::" #OP),
  static const llvm::StringSet<> kLower{AT_FORALL_LOWER_PRECISION_FP(GRADPLAN_NAME_OF)};
  static const llvm::StringSet<> kWidest{AT_FORALL_PROMOTE(GRADPLAN_NAME_OF)};
  static const llvm::StringSet<> kFloat{AT_FORALL_FP32(GRADPLAN_NAME_OF)
                                            AT_FORALL_FP32_SET_OPT_DTYPE(GRADPLAN_NAME_OF)};
#undef GRADPLAN_NAME_OF
  static const llvm::StringSet<> kWidestOnCpu{"aten::cat", "aten::stack", "aten::index_copy"};

  const std::string& name = op.schema().name();
  if (op.schema().is_mutable() ||
      (asCpu_ && !op.hasKernelForDispatchKey(c10::DispatchKey::AutocastCPU)))
    return Policy::Keep;
  if (kLower.contains(name))
    return Policy::Lower;
  if ((asCpu_ ? kWidestOnCpu : kWidest).contains(name))
    return Policy::Widest;
  return asCpu_ || kFloat.contains(name) ? Policy::Float : Policy::Keep;
}

bool MetaAutocast::applies(const c10::OperatorHandle& op) const {
  return at::autocast::is_autocast_enabled(at::kCPU) && policyFor(op) != Policy::Keep;
}

void MetaAutocast::call(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const auto arguments =
      llvm::MutableArrayRef<c10::IValue>(stack).take_back(op.schema().arguments().size());
  const Policy policy = policyFor(op);
  bool isFloat = policy == Policy::Float;
  for (const c10::IValue& argument : arguments) {
    forEachTensor(argument, [&](const at::Tensor& tensor) {
      isFloat |= policy == Policy::Widest && tensor.scalar_type() == at::kFloat;
    });
  }
  const at::ScalarType type = isFloat ? at::kFloat : at::autocast::get_autocast_dtype(at::kCPU);
  const std::optional<int> dtype = op.schema().argumentIndexWithName("dtype");
  const bool namesItsType = dtype && !arguments[*dtype].isNone();

  const c10::impl::ExcludeDispatchKeyGuard noAutocast(c10::DispatchKey::AutocastCPU);
  const auto castUnlessNamed = [&](const at::Tensor& tensor) {
    return namesItsType ? tensor : cast(tensor, type);
  };
  for (c10::IValue& argument : arguments)
    argument = mapTensors(argument, castUnlessNamed);
  op.callBoxed(stack);
}

at::Tensor MetaAutocast::cast(const at::Tensor& tensor, at::ScalarType type) {
  if (!isEligible(tensor) || tensor.scalar_type() == type)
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

void MetaAutocast::dropCastsIfOver() {
  at::autocast::increment_nesting(); // Only a change tells the depth.
  if (at::autocast::decrement_nesting() == 0)
    casts_.clear();
}

} // namespace gradplan
