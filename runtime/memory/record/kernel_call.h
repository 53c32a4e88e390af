#pragma once

#include "runtime/memory/record/snapshot.h"
#include "runtime/recompute/saved_values.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DefaultDtype.h>

namespace gradplan {

/// A tensor, less its storage.
struct Geometry {
  explicit Geometry(const at::Tensor& tensor);

  bool describes(const at::Tensor& tensor) const;
  at::Tensor over(c10::Storage storage) const;

  c10::DispatchKeySet keys;
  caffe2::TypeMeta dtype;
  int64_t offset;
  c10::DimVector sizes;
  c10::DimVector strides;
};

/// Whether a storage and a `Geometry` say all that there is to the tensor.
bool isPlain(const at::Tensor& tensor);
/// A Python number, which autograd never saves and nothing can write to.
bool isNumber(const at::Tensor& tensor);

inline const at::TensorBase& baseOf(const at::Tensor& tensor) {
  return tensor.is_view() ? tensor._base() : static_cast<const at::TensorBase&>(tensor);
}

/// One call of an operator, with values in the places of its tensors. Each `Data` is a `Snapshot`.
class KernelCall {
public:
  struct Operand {
    ValueId value;
    Geometry geometry;
    /// The call writes to a copy, since the value is an input of the tape.
    bool needsCopy = false;
  };

  struct Result {
    ValueId value;
    Geometry geometry;
    /// Among the operands, followed by the tensors that the call returns.
    size_t position;
  };

  /// Takes note of the modes and the random state that the call is about to run under.
  KernelCall(c10::OperatorHandle op, llvm::ArrayRef<c10::IValue> arguments, c10::Device device);

  /// Makes the call for the first time, on the arguments at the top of the stack.
  void runFirst(llvm::function_ref<void()> call, torch::jit::Stack& stack);
  void runAgain(Values& values) const;
  /// The same on these arguments. Returns its results.
  torch::jit::Stack runOn(torch::jit::Stack stack) const;

  llvm::ArrayRef<c10::IValue> arguments() const { return arguments_; }

  /// In the order of the arguments' tensors, less the numbers.
  llvm::SmallVector<Operand, 2> operands;
  llvm::SmallVector<Result, 1> results;

private:
  c10::OperatorHandle op_;
  std::vector<c10::IValue> arguments_;
  c10::Device device_;
  /// An LSTM's results depend on the mode, and autocast acts on the operators inside a kernel.
  bool hasGradMode_;
  c10::DispatchKeySet excluded_;
  caffe2::TypeMeta defaultType_ = c10::get_default_dtype();
  at::ScalarType autocastType_ = at::ScalarType::Undefined;
  /// The generator that it draws from, its earlier state, and the argument that can name another.
  at::Generator generator_;
  at::Generator randomState_;
  std::optional<int> generatorIndex_;
};

} // namespace gradplan
