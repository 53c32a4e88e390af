#pragma once

#include "tests/emulator/timeline.h"

#include <c10/core/Stream.h>

namespace emulator {

constexpr c10::DeviceType kDeviceType = c10::kPrivateUse1;
constexpr c10::DeviceIndex kDeviceCount = 4;

/// Gives torch the devices, their streams and their events.
void registerDevice();

/// In these, a device without an index is the calling thread's current one.
c10::Stream streamOn(c10::Device device, c10::StreamId id);
c10::Stream currentStream(c10::Device device = kDeviceType);
c10::StreamId newStreamId();

inline StreamKey keyOf(c10::Stream stream) {
  return {stream.device_index(), stream.id()};
}

} // namespace emulator
