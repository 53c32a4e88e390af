#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <llvm/ADT/ArrayRef.h>
#include <llvm/ADT/DenseMap.h>

namespace gradplan {

/// While it lives, the meta device acts on this thread as a CPU or a GPU would, where that changes
/// what is allocated: in attention, dropout and autocast. At most one may exist at a time.
///
/// torch has no autocast for the meta device, so its tensors are cast while the CPU's autocast is
/// on. A checkpoint restores that for its recompute.
///
/// It needs the meta kernels that torch registers from Python.
class MetaDevice {
public:
  /// Takes the GPU's compute capability, or 0 for a CPU.
  explicit MetaDevice(int capability);
  ~MetaDevice();
  MetaDevice(const MetaDevice&) = delete;
  MetaDevice& operator=(const MetaDevice&) = delete;

  bool isCpu() const { return capability_ == 0; }
  bool attendedInBfloat16() const { return attendedInBfloat16_; }

private:
  static void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                        torch::jit::Stack* stack);
  void callWithCasts(const c10::OperatorHandle& op, torch::jit::Stack& stack, at::ScalarType type);
  at::Tensor cast(const at::Tensor& tensor, at::ScalarType type);

  int capability_;
  bool attendedInBfloat16_ = false;
  /// Each with its weight, whose address it keeps from being used again.
  llvm::DenseMap<const c10::TensorImpl*, std::pair<at::Tensor, at::Tensor>> casts_;
};

/// Whether autocast, torch's or a `MetaDevice`'s, will make a second call in this one's place.
bool isCalledAgainByAutocast(const c10::OperatorHandle& op, llvm::ArrayRef<c10::IValue> inputs);

} // namespace gradplan
