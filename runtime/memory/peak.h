#pragma once

#include <c10/core/Device.h>

#include <optional>

namespace gradplan {

/// The most that tensors have taken on a device, since the trainer last reset that count. For the
/// CPU it is the most that the process has had resident. Empty if the device keeps no count.
std::optional<int64_t> peakBytes(c10::Device device);

} // namespace gradplan
