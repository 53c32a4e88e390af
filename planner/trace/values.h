#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>
#include <ATen/record_function.h>
#include <llvm/ADT/ArrayRef.h>
#include <llvm/ADT/STLExtras.h>

#include <vector>

namespace gradplan {

/// It also keeps the storage's address from being used again.
using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

inline c10::StorageImpl* storageOf(const at::Tensor& tensor) {
  return tensor.storage().unsafeGetStorageImpl();
}

inline llvm::ArrayRef<c10::IValue> inputsOf(const at::RecordFunction& call) {
  const llvm::ArrayRef<c10::IValue> inputs(call.inputs().begin(), call.inputs().end());
  return inputs;
}

/// Those of a boxed call, which are at the top of its stack.
inline auto argumentsOf(const c10::FunctionSchema& schema, std::vector<c10::IValue>& stack) {
  return llvm::MutableArrayRef<c10::IValue>(stack).take_back(schema.arguments().size());
}

/// Visits the defined tensors in one value or several, through tuples, lists and dictionaries.
void forEachTensor(llvm::ArrayRef<c10::IValue> values,
                   llvm::function_ref<void(const at::Tensor&)> visit);

std::vector<at::Tensor> tensorsIn(const c10::IValue& value);

/// Whether a call with these arguments writes to the one at `index`. Without them, whether any may.
bool writesTo(const c10::FunctionSchema& schema, size_t index,
              llvm::ArrayRef<c10::IValue> arguments = {});

/// A copy with each of those tensors replaced, in the same order.
c10::IValue mapTensors(const c10::IValue& value,
                       llvm::function_ref<at::Tensor(const at::Tensor&)> replace);

} // namespace gradplan
