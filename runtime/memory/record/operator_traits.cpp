#include "runtime/memory/record/operator_traits.h"

#include <c10/core/impl/VirtualGuardImpl.h>
#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringRef.h>

namespace gradplan {
namespace {

bool nameHasAny(const c10::FunctionSchema& schema, std::initializer_list<llvm::StringRef> words) {
  const llvm::StringRef name = schema.name();
  return llvm::any_of(words, [&](llvm::StringRef word) { return name.contains(word); });
}

} // namespace

bool isFromAten(const c10::FunctionSchema& schema) {
  return schema.name().starts_with("aten::");
}

bool isCollective(const c10::FunctionSchema& schema) {
  return !isFromAten(schema) && nameHasAny(schema, {"c10d", "symm_mem::"});
}

bool isRepeatable(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  llvm::ArrayRef<c10::IValue> arguments) {
  const c10::DispatchKey backend =
      c10::toRuntimePerBackendFunctionalityKey(c10::DispatchKey::Dense, keys.highestBackendKey());
  // A dispatch mode may change results. Meta tensors have none, and are traced under a mode.
  if (keys.has(c10::DispatchKey::Python) && !keys.has_backend(c10::BackendComponent::MetaBit) &&
      llvm::none_of(arguments, [](auto& a) { return a.isDevice() && a.toDevice().is_meta(); }))
    return false;
  if (!isFromAten(op.schema()) && keys.has(c10::DispatchKey::Dense) &&
      !op.hasComputedKernelForDispatchKey(backend))
    return false;
  // cuDNN's recurrent layers keep their random state in a tensor, which the schema does not mark.
  return !isCollective(op.schema()) && !op.schema().argumentIndexWithName("dropout_state") &&
         llvm::none_of(arguments, [](const c10::IValue& argument) {
           return argument.isObject() || argument.isCapsule() || argument.isPyObject() ||
                  argument.isStorage() || argument.isStream();
         });
}

bool roundsUnsteadily(const c10::OperatorHandle& op) {
  return !isFromAten(op.schema()) || op.hasTag(at::Tag::nondeterministic_bitwise) ||
         nameHasAny(op.schema(), {"index_", "scatter", "::put", "cumsum", "bincount", "histc"});
}

bool isChoice(const c10::OperatorHandle& op, const at::Tensor& result) {
  const at::ScalarType type = result.scalar_type();
  if (op.hasTag(at::Tag::nondeterministic_seeded)) // Dropout's mask, or attention's seed.
    return nameHasAny(op.schema(), {"multinomial", "bernoulli"});
  return type == at::kLong || type == at::kInt || type == at::kBool;
}

bool isSmallCollective(const c10::FunctionSchema& schema, llvm::ArrayRef<at::Tensor> tensors) {
  return nameHasAny(schema, {"allreduce", "all_reduce", "allgather", "all_gather", "broadcast",
                             "barrier", "wait_tensor"}) &&
         llvm::all_of(tensors, [](const at::Tensor& tensor) {
           return tensor.numel() * tensor.itemsize() <= kFewBytes;
         });
}

c10::Device deviceOfCall(llvm::ArrayRef<c10::IValue> arguments,
                         llvm::ArrayRef<at::Tensor> tensors) {
  for (const c10::IValue& argument : arguments) {
    if (!argument.isDevice() || argument.toDevice().is_cpu())
      continue;
    const c10::Device device = argument.toDevice();
    return device.has_index() || device.is_meta()
               ? device
               : c10::impl::VirtualGuardImpl(device.type()).getDevice();
  }
  const auto* onDevice = llvm::find_if_not(tensors, std::mem_fn(&at::Tensor::is_cpu));
  return onDevice == tensors.end() ? at::kCPU : onDevice->device();
}

} // namespace gradplan
