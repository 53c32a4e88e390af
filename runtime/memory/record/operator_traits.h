#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <llvm/ADT/ArrayRef.h>

// What can be told of an operator's call.

namespace gradplan {

bool isFromAten(const c10::FunctionSchema& schema);
bool isCollective(const c10::FunctionSchema& schema);

/// Whether a call with the same tensors and random state gives the same results, and does no more.
bool isRepeatable(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  llvm::ArrayRef<c10::IValue> arguments);

/// A library's operator may draw from a generator of its own. So it is empty for one of those,
/// until `noteRepeat` has been given the results of one call and of its repeat.
std::optional<bool> repeatsItself(const c10::OperatorHandle& op);
bool noteRepeat(const c10::OperatorHandle& op, llvm::ArrayRef<c10::IValue> first,
                llvm::ArrayRef<c10::IValue> second);

/// Whether its last bits can differ from run to run, as a sum of atomic additions does.
bool roundsUnsteadily(const c10::OperatorHandle& op);

/// Whether this result of a call on floating-point tensors picks among them, as a router's does.
bool isChoice(const c10::OperatorHandle& op, const at::Tensor& result);

/// Whether all ranks pass it the same few bytes, so that each can tell that it is small for all.
bool isSmallCollective(const c10::FunctionSchema& schema, llvm::ArrayRef<at::Tensor> tensors);

/// The accelerator among its arguments, or else the CPU.
c10::Device deviceOfCall(llvm::ArrayRef<c10::IValue> arguments, llvm::ArrayRef<at::Tensor> tensors);

/// A copy of this much costs next to nothing.
inline constexpr size_t kFewBytes = 64 << 10;

} // namespace gradplan
