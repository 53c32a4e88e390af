#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>
#include <llvm/ADT/ArrayRef.h>
#include <llvm/ADT/STLExtras.h>

#include <vector>

namespace gradplan {

/// Visits the defined tensors in a value, through tuples, lists and dictionaries.
void forEachTensor(const c10::IValue& value, llvm::function_ref<void(const at::Tensor&)> visit);

std::vector<at::Tensor> tensorsIn(const c10::IValue& value);

/// Whether a call with these arguments writes to the one at `index`. Without them, whether any may.
bool writesTo(const c10::FunctionSchema& schema, size_t index,
              llvm::ArrayRef<c10::IValue> arguments = {});

/// A copy with each of those tensors replaced, in the same order.
c10::IValue mapTensors(const c10::IValue& value,
                       llvm::function_ref<at::Tensor(const at::Tensor&)> replace);

} // namespace gradplan
