#include "runtime/memory/device_allocator.h"

#include <c10/core/AllocatorConfig.h>
#include <c10/util/env.h>

#include <cerrno>
#include <fstream>
#include <sys/resource.h>
#include <unistd.h>

namespace gradplan {
namespace {

/// A process that receives a tensor in an expandable segment takes a file descriptor from the
/// sender with `pidfd_getfd`. Old kernels lack that call, and containers or the Yama module may
/// forbid it.
bool canShareExpandableSegments() {
  constexpr long kPidfdGetfd = 438; // The headers that the wheel is built with lack it.
  const bool hasCall = syscall(kPidfdGetfd, -1, -1, 0) == -1 && errno == EBADF;
  int yamaScope = 0;
  std::ifstream("/proc/sys/kernel/yama/ptrace_scope") >> yamaScope;
  return hasCall && yamaScope == 0 &&
         c10::utils::check_env("TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC").value_or(true);
}

} // namespace

c10::DeviceAllocator* countingAllocatorOf(c10::Device device) {
  auto* allocator = dynamic_cast<c10::DeviceAllocator*>(c10::GetAllocator(device.type()));
  try {
    if (allocator)
      allocator->getDeviceStats(device.index());
    return allocator;
  } catch (const c10::Error&) {
    return nullptr;
  }
}

std::optional<int64_t> peakBytes(c10::Device device) {
  if (device.is_cpu()) {
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss * 1024;
  }
  c10::DeviceAllocator* allocator = countingAllocatorOf(device);
  if (!allocator)
    return std::nullopt;
  return allocator->getDeviceStats(device.index()).allocated_bytes.front().peak;
}

void preferExpandableSegments() {
  if (!c10::CachingAllocator::getAllocatorSettings().empty() || !canShareExpandableSegments())
    return;
  c10::CachingAllocator::setAllocatorSettings("expandable_segments:True");
  // One lasting tensor in a cached segment would keep all of that segment from the driver.
  c10::getDeviceAllocator(c10::kCUDA)->emptyCache();
}

} // namespace gradplan
