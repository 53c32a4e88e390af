#pragma once

#include "planner/trace/profile/autocast.h"

namespace gradplan {

/// While it lives, the meta device acts on this thread as a CPU or a GPU would, where that changes
/// what is allocated: in attention, dropout and autocast. At most one may exist at a time.
///
/// It needs the meta kernels that torch registers from Python.
class MetaDevice {
public:
  explicit MetaDevice(bool asCpu);
  ~MetaDevice();
  MetaDevice(const MetaDevice&) = delete;
  MetaDevice& operator=(const MetaDevice&) = delete;

private:
  friend bool isCalledAgainByAutocast(const c10::OperatorHandle&, c10::ArrayRef<const c10::IValue>);

  static void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                        torch::jit::Stack* stack);

  bool asCpu_;
  MetaAutocast autocast_;
};

/// Whether autocast, torch's or a `MetaDevice`'s, will make a second call in this one's place.
bool isCalledAgainByAutocast(const c10::OperatorHandle& op,
                             c10::ArrayRef<const c10::IValue> inputs);

} // namespace gradplan
