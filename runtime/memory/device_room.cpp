// When the allocator finds no gap for a tensor and the device is full, it gives its cache back to
// the driver. That waits for the device, so it must be rare. How much is lost to gaps depends on
// the job, so the room shrinks after each flush, and slowly grows back.

#include "runtime/memory/device_room.h"

#include "planner/cost/memory_model.h"

#include <c10/core/AllocatorConfig.h>
#include <c10/util/env.h>
#include <llvm/ADT/StringExtras.h>

#include <atomic>
#include <cerrno>
#include <fstream>
#include <unistd.h>
#include <utility>

namespace gradplan {
namespace {

/// Shares of the room. Segments of a fixed size leave wider gaps than expandable ones.
constexpr double kLostToFixedSegments = 0.08;
constexpr double kLostAtEachFlush = 0.03;
constexpr double kMostLost = 0.5;
constexpr double kForwardsToRegain = 300;

constexpr int64_t kLeftToLibraries = 512 << 20;

std::atomic<double (*)(c10::Device)> memoryFraction = nullptr;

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

void useMemoryFraction(double (*read)(c10::Device)) {
  memoryFraction = read;
}

int64_t cpuMemoryOfRank() {
  int64_t ranks = 1;
  llvm::to_integer(c10::utils::get_env("LOCAL_WORLD_SIZE").value_or("1"), ranks);
  return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / std::max<int64_t>(ranks, 1);
}

void preferExpandableSegments() {
  if (!c10::CachingAllocator::getAllocatorSettings().empty() || !canShareExpandableSegments())
    return;
  c10::CachingAllocator::setAllocatorSettings("expandable_segments:True");
  // One lasting tensor in a cached segment would keep all of that segment from the driver.
  c10::getDeviceAllocator(c10::kCUDA)->emptyCache();
}

DeviceRoom::DeviceRoom(c10::Device device)
    : allocator_(c10::getDeviceAllocator(device.type())), device_(device),
      flushes_(allocator_->getDeviceStats(device.index()).num_alloc_retries) {}

DeviceRoom::Reading DeviceRoom::measure(bool hasKept) {
  const auto [free, total] = allocator_->getMemoryInfo(device_.index());
  const auto stats = allocator_->getDeviceStats(device_.index());
  double (*read)(c10::Device) = memoryFraction;
  // Without a limit, `cudaMallocAsync` gives a fraction far above 1.
  const double fraction = read && device_.is_cuda() ? std::min(read(device_), 1.0) : 1;
  const double allowed = fraction * static_cast<double>(total);
  const int64_t available = static_cast<int64_t>(free) + stats.reserved_bytes.front().current;
  const int64_t automatic =
      automaticBudget(total, std::min<int64_t>(available, std::llround(allowed)));

  bool hasFlushed = std::exchange(flushes_, stats.num_alloc_retries) < stats.num_alloc_retries;
  // The allocator fills the device before it flushes. NCCL and CUDA itself could then not get the
  // memory that they take at the first use of a collective or a kernel.
  if (hasKept && std::cmp_less(free, std::min(kLeftToLibraries, available / 32)) &&
      lostShare_ + kLostAtEachFlush <= kMostLost) {
    allocator_->emptyCache();
    hasFlushed = true;
  }
  const double change = hasFlushed ? kLostAtEachFlush : -kLostAtEachFlush / kForwardsToRegain;
  lostShare_ = std::clamp(lostShare_ + change, 0.0, kMostLost);
  const bool expands = c10::CachingAllocator::AcceleratorAllocatorConfig::use_expandable_segments();
  const double share = 1 - lostShare_ - (expands ? 0 : kLostToFixedSegments);
  return {automatic, std::llround(share * static_cast<double>(automatic)),
          static_cast<int64_t>(total)};
}

} // namespace gradplan
