#pragma once

#include "runtime/memory/meter.h"

#include <c10/core/Device.h>

#include <memory>

namespace gradplan {

/// It reads the count of the device's allocator before each operator, and never resets its peak.
/// Throws if the allocator keeps no count.
std::unique_ptr<Meter> makeDeviceMeter(c10::Device device, Meter::Listener listener);

/// The device's size less a margin, for a budget of "auto".
int64_t automaticDeviceBudget(c10::Device device);

} // namespace gradplan
