#include "runtime/memory/record/ambient_state.h"

#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <llvm/ADT/ScopeExit.h>

namespace gradplan {

at::Generator cloneOf(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  return generator.clone();
}

void setState(at::Generator generator, const at::Generator& from) {
  const at::Tensor state = from.get_state();
  const std::scoped_lock lock(generator.mutex());
  generator.set_state(state);
}

AmbientState::OnDevice::OnDevice(c10::Device device)
    : device(device), autocasts(at::autocast::is_autocast_enabled(device.type())),
      autocastType(at::autocast::get_autocast_dtype(device.type())),
      random(cloneOf(at::globalContext().defaultGenerator(device))) {}

void AmbientState::OnDevice::restore() const {
  at::autocast::set_autocast_enabled(device.type(), autocasts);
  at::autocast::set_autocast_dtype(device.type(), autocastType);
  setState(at::globalContext().defaultGenerator(device), random);
}

AmbientState::AmbientState(at::TensorList tensors, c10::Device device) {
  const auto note = [&](c10::Device next) {
    if (!next.is_meta() && std::ranges::find(states_, next, &OnDevice::device) == states_.end())
      states_.emplace_back(next);
  };
  note(at::kCPU);
  note(device);
  for (const at::Tensor& tensor : tensors)
    note(tensor.device());
}

void AmbientState::run(llvm::function_ref<void()> function) const {
  std::vector<OnDevice> present;
  for (const OnDevice& past : states_) {
    present.emplace_back(past.device);
    past.restore();
  }
  // A cast that autocast has cached would tie this graph to another.
  const bool caches = at::autocast::is_autocast_cache_enabled();
  at::autocast::set_autocast_cache_enabled(false);
  const auto back = llvm::make_scope_exit([&] {
    at::autocast::set_autocast_cache_enabled(caches);
    llvm::for_each(llvm::reverse(present), std::mem_fn(&OnDevice::restore));
  });
  const at::AutoGradMode recording(true);
  function();
}

} // namespace gradplan
