#pragma once

#include <ATen/core/Tensor.h>
#include <llvm/ADT/STLExtras.h>

namespace gradplan {

/// What a function's result depends on besides its inputs: random numbers and autocast.
class AmbientState {
public:
  /// That of the CPU, of this device, and of the tensors' devices.
  explicit AmbientState(at::TensorList tensors, c10::Device device = at::kCPU);

  /// Calls the function under that state, with gradients on.
  void run(llvm::function_ref<void()> function) const;

private:
  struct OnDevice {
    explicit OnDevice(c10::Device device);
    void restore() const;

    c10::Device device;
    bool autocasts;
    at::ScalarType autocastType;
    at::Generator random;
  };

  std::vector<OnDevice> states_;
};

/// A generator in the same state.
at::Generator cloneOf(at::Generator generator);
void setState(at::Generator generator, const at::Generator& from);

} // namespace gradplan
