#pragma once

#include "runtime/recompute/meter.h"

#include <c10/core/Device.h>

#include <memory>

namespace gradplan {

/// It reads the allocator's count before each allocation, and never resets its statistics. Null if
/// the allocator keeps no count, or cannot be watched.
std::unique_ptr<Meter> makeDeviceMeter(c10::Device device, Meter::Listener listener);

} // namespace gradplan
