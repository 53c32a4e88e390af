#pragma once

#include "runtime/recompute/memory_tracker.h"

#include <ATen/core/Tensor.h>

namespace gradplan {

/// From now on, counts the tensors that the process makes on the CPU. torch keeps no such count.
void countCpuMemory();

/// A tracker that hears of each allocation on the first weight's device. It has no meter if that
/// device's allocator keeps no count, or cannot be watched.
std::shared_ptr<MemoryTracker> trackMemory(at::TensorList weights);

/// The most that tensors have taken on a device, since the trainer last reset that count. For the
/// CPU it is the most that the process has had resident. Empty if the device keeps no count.
std::optional<int64_t> peakBytes(c10::Device device);

} // namespace gradplan
