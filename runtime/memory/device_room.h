#pragma once

#include <c10/core/CachingDeviceAllocator.h>

namespace gradplan {

/// Only code that knows CUDA can read `set_per_process_memory_fraction`, so it supplies the reader.
void useMemoryFraction(double (*read)(c10::Device));

/// This rank's part of the host's memory, which stands for the size of its device.
int64_t cpuMemoryOfRank();

/// Turns on CUDA's expandable segments, unless the user has settings of their own for the
/// allocator, or tensors in such segments could not be shared with another process.
void preferExpandableSegments();

/// Measures how much of an accelerator's memory this process can use. That changes as other
/// processes come and go, and as NCCL starts its communicators.
class DeviceRoom {
public:
  struct Reading {
    /// The budget that "auto" stands for.
    int64_t automatic = 0;
    /// How much of that the allocator can hold without flushing its cache.
    int64_t withoutFlush = 0;
    /// The device's size.
    int64_t total = 0;
  };

  /// The device's allocator must keep a count.
  explicit DeviceRoom(c10::Device device);

  /// Call it before each forward, and say whether the latest step kept activations.
  Reading measure(bool hasKept);

private:
  c10::DeviceAllocator* allocator_;
  c10::Device device_;
  /// The allocator's count of flushes, at the last reading.
  int64_t flushes_;
  /// The share of the room that recent flushes have shown to be lost to gaps.
  double lostShare_ = 0;
};

} // namespace gradplan
