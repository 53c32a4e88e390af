#include "runtime/memory/device_meter.h"

#include "planner/ir/device.h"
#include "runtime/memory/device_allocator.h"
#include "runtime/memory/listeners.h"
#include "runtime/memory/virtual_hook.h"

#include <ATen/ops/empty.h>
#include <c10/core/AllocatorConfig.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <llvm/ADT/ScopeExit.h>
#include <llvm/Support/MathExtras.h>

#include <atomic>
#include <bit>

namespace gradplan {
namespace {

/// What the allocator adds to its count for this request.
int64_t roundedUp(size_t bytes) {
  constexpr size_t kLeastBlock = 512;
  bytes = std::clamp<size_t>(bytes, 1, kMaxBytes);
  const size_t divisions =
      c10::CachingAllocator::AcceleratorAllocatorConfig::roundup_power2_divisions(bytes);
  const size_t step = divisions > 1 ? std::bit_floor(bytes) / divisions : 0;
  return static_cast<int64_t>(llvm::alignTo(bytes, std::max(step, kLeastBlock)));
}

/// The part of a meter that an allocation on another thread may keep alive.
struct DeviceCount {
  c10::DeviceAllocator& allocator;
  c10::Device device;
  Meter::Listener listener;
  std::atomic<int64_t> peak = 0;

  /// The allocation that this thread is about to make.
  static inline thread_local int64_t requested = 0;

  int64_t inUse() const {
    return allocator.getDeviceStats(device.index()).allocated_bytes.front().current + requested;
  }
  bool isCurrent() const {
    return c10::impl::VirtualGuardImpl(device.type()).getDevice() == device;
  }
};

c10::DataPtr (*allocateUnwatched)(c10::Allocator*, size_t) = nullptr;

/// Never destroyed: tensors outlive statics.
Listeners<DeviceCount>& deviceCounts() {
  static auto* const all = new Listeners<DeviceCount>;
  return *all;
}

c10::DataPtr allocateWatched(c10::Allocator* self, size_t bytes) {
  auto counts = deviceCounts().living();
  llvm::erase_if(counts, [&](const auto& count) { return bytes == 0 || !count->isCurrent(); });
  {
    DeviceCount::requested = roundedUp(bytes);
    const auto reset = llvm::make_scope_exit([] { DeviceCount::requested = 0; });
    for (const auto& count : counts)
      count->listener.beforeAllocation();
  }
  c10::DataPtr block;
  try {
    block = allocateUnwatched(self, bytes);
  } catch (const c10::OutOfMemoryError&) {
    if (llvm::count_if(counts, [](const auto& count) { return count->listener.afterFailure(); }) ==
        0)
      throw;
    block = allocateUnwatched(self, bytes);
  }
  for (const auto& count : counts)
    count->peak = std::max<int64_t>(count->peak, count->inUse());
  return block;
}

class DeviceMeter : public Meter {
public:
  DeviceMeter(c10::DeviceAllocator& allocator, c10::Device device, Listener listener)
      : count_(std::make_shared<DeviceCount>(allocator, device, std::move(listener))) {
    deviceCounts().add(count_);
  }

  int64_t inUse() const override { return count_->inUse(); }
  int64_t takePeak() override { return count_->peak.exchange(0); }

private:
  std::shared_ptr<DeviceCount> count_;
};

} // namespace

std::unique_ptr<Meter> makeDeviceMeter(c10::Device device, Meter::Listener listener) {
  c10::DeviceAllocator* allocator = countingAllocatorOf(device);
  if (!allocator)
    return nullptr;
  // Under PYTORCH_NO_CUDA_MEMORY_CACHING, the count stays at 0.
  const at::Tensor probe = at::empty({1}, at::device(device));
  if (allocator->getDeviceStats(device.index()).allocated_bytes.front().current == 0)
    return nullptr;
  // A process has one kind of accelerator, whose allocator cannot change once it has been used.
  static const bool kIsHooked = hookVirtual<c10::Allocator>(*allocator, &c10::Allocator::allocate,
                                                            allocateWatched, allocateUnwatched);
  return kIsHooked ? std::make_unique<DeviceMeter>(*allocator, device, std::move(listener))
                   : nullptr;
}

} // namespace gradplan
