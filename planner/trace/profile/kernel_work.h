#pragma once

#include "planner/ir/profile.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>

namespace gradplan {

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
