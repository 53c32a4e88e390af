#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include <optional>

namespace gradplan {

/// Null if the device's allocator keeps no count, as a pluggable one does not.
c10::DeviceAllocator* countingAllocatorOf(c10::Device device);

/// The most that tensors have taken on a device, since the trainer last reset that count. For the
/// CPU it is the most that the process has had resident. Empty if the device keeps no count.
std::optional<int64_t> peakBytes(c10::Device device);

/// Turns on CUDA's expandable segments, unless the user has settings of their own for the
/// allocator, or tensors in such segments could not be shared with another process.
void preferExpandableSegments();

} // namespace gradplan
