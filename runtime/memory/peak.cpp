#include "runtime/memory/peak.h"

#include <c10/core/CachingDeviceAllocator.h>

#include <sys/resource.h>

namespace gradplan {

std::optional<int64_t> peakBytes(c10::Device device) {
  if (device.is_cpu()) {
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss * 1024;
  }
  auto* allocator = dynamic_cast<c10::DeviceAllocator*>(c10::GetAllocator(device.type()));
  if (!allocator)
    return std::nullopt;
  return allocator->getDeviceStats(device.index()).allocated_bytes.front().peak;
}

} // namespace gradplan
