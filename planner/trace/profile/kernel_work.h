#pragma once

#include "planner/ir/profile.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

namespace gradplan {

/// Whether it only calls other operators, and so is no kernel itself.
inline bool isComposite(const c10::OperatorHandle& op) {
  return op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
         !op.hasKernelForDispatchKey(c10::DispatchKey::CPU);
}

/// Whether it only gives or changes a tensor's shape, and leaves the storage as it is.
inline bool isView(const c10::OperatorHandle& op) {
  if (op.hasTag(at::Tag::inplace_view))
    return !op.schema().name().starts_with("aten::resize");
  const std::vector<c10::Argument>& returns = op.schema().returns();
  return !returns.empty() && returns.front().alias_info() && !op.schema().is_mutable();
}

/// Whether its sizes and storage can be read.
inline bool hasPlainShape(const at::Tensor& tensor) {
  return tensor.defined() && tensor.has_storage() && !tensor.is_nested() &&
         !tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides();
}

/// A call of an operator that has returned.
struct OperatorCall {
  const c10::FunctionSchema& schema;
  llvm::ArrayRef<c10::IValue> arguments;
  /// The plain tensors among its arguments, and its results.
  std::vector<at::Tensor> in;
  std::vector<at::Tensor> out;

  /// Without `aten::`.
  llvm::StringRef name() const;
};

/// Its name, arithmetic and traffic, from shapes alone. Empty if it runs no kernel, as a view.
std::optional<Kernel> kernelOf(const OperatorCall& call);

/// The bytes that its kernel allocates and frees again, which no shape shows.
int64_t workspaceOf(const OperatorCall& call, bool onCpu);

} // namespace gradplan
