#pragma once

#include "planner/trace/values.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/allclose.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/Synchronized.h>
#include <llvm/ADT/StringRef.h>
#include <llvm/Support/ManagedStatic.h>

// What can be told of an operator's call.

namespace gradplan {

/// A copy of this much costs next to nothing.
inline constexpr size_t kFewBytes = 64 << 10;

inline bool nameHasAny(const c10::FunctionSchema& schema,
                       std::initializer_list<llvm::StringRef> words) {
  const llvm::StringRef name = schema.name();
  return llvm::any_of(words, [&](llvm::StringRef word) { return name.contains(word); });
}

inline bool isFromAten(const c10::FunctionSchema& schema) {
  return schema.name().starts_with("aten::");
}

inline bool isCollective(const c10::FunctionSchema& schema) {
  return !isFromAten(schema) && nameHasAny(schema, {"c10d", "symm_mem::"});
}

/// Never destroyed: other threads may be recording when the process exits.
inline llvm::ManagedStatic<c10::Synchronized<std::unordered_map<c10::OperatorName, bool>>> repeats;

/// A library's operator may draw from a generator of its own. So it is empty for one of those,
/// until `noteRepeat` has been given the results of one call and of its repeat.
inline std::optional<bool> repeatsItself(const c10::OperatorHandle& op) {
  if (isFromAten(op.schema()))
    return true;
  return repeats->withLock([&](const auto& verdicts) {
    const auto found = verdicts.find(op.operator_name());
    return found == verdicts.end() ? std::nullopt : std::optional(found->second);
  });
}

/// Only the first result counts. The others can be scratch memory that the kernel leaves unwritten.
inline bool noteRepeat(const c10::OperatorHandle& op, llvm::ArrayRef<c10::IValue> first,
                       llvm::ArrayRef<c10::IValue> second) {
  if (first.empty())
    return true;
  const at::NoGradGuard noGradients;
  const auto agree = [](const at::Tensor& a, const at::Tensor& b) {
    if (a.sizes() != b.sizes() || a.layout() != at::kStrided)
      return false;
    if (!a.is_floating_point() || a.itemsize() == 1)
      return a.equal(b);
    const double rounding = a.itemsize() == 2 ? 2e-2 : 1e-4;
    return a.equal(b) || at::allclose(a, b, rounding, rounding / 10, /*equal_nan=*/true);
  };
  const bool agrees =
      std::ranges::equal(tensorsIn(first.front()), tensorsIn(second.front()), agree);
  return repeats->withLock([&](auto& verdicts) { return verdicts[op.operator_name()] = agrees; });
}

/// Whether a call with the same tensors and random state gives the same results, and does no more.
inline bool isRepeatable(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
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
  return !isCollective(op.schema()) && repeatsItself(op).value_or(true) &&
         !op.schema().argumentIndexWithName("dropout_state") &&
         llvm::none_of(arguments, [](const c10::IValue& argument) {
           return argument.isObject() || argument.isCapsule() || argument.isPyObject() ||
                  argument.isStorage() || argument.isStream();
         });
}

/// Whether its last bits can differ from run to run, as a sum of atomic additions does.
inline bool roundsUnsteadily(const c10::OperatorHandle& op) {
  return !isFromAten(op.schema()) || op.hasTag(at::Tag::nondeterministic_bitwise) ||
         nameHasAny(op.schema(), {"index_", "scatter", "::put", "cumsum", "bincount", "histc"});
}

/// Whether this result of a call on floating-point tensors picks among them, as a router's does.
inline bool isChoice(const c10::OperatorHandle& op, const at::Tensor& result) {
  const at::ScalarType type = result.scalar_type();
  if (op.hasTag(at::Tag::nondeterministic_seeded)) // Dropout's mask, or attention's seed.
    return nameHasAny(op.schema(), {"multinomial", "bernoulli"});
  return type == at::kLong || type == at::kInt || type == at::kBool;
}

/// Whether all ranks pass it the same few bytes, so that each can tell that it is small for all.
inline bool isSmallCollective(const c10::FunctionSchema& schema,
                              llvm::ArrayRef<at::Tensor> tensors) {
  return nameHasAny(schema, {"allreduce", "all_reduce", "allgather", "all_gather", "broadcast",
                             "barrier", "wait_tensor"}) &&
         llvm::all_of(tensors, [](const at::Tensor& tensor) {
           return tensor.numel() * tensor.itemsize() <= kFewBytes;
         });
}

/// The accelerator among its arguments, or else the CPU.
inline c10::Device deviceOfCall(llvm::ArrayRef<c10::IValue> arguments,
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
