#pragma once

#include "planner/ir/parameter.h"

namespace gradplan {

/// The kinds of arithmetic that a device does at different rates. The first three are in half
/// precision: a product, one with a side that is no multiple of 8, and fused attention.
enum class Arithmetic : uint8_t { Half, Unaligned, Attention, Tf32, Single };

template <>
inline constexpr std::array kSpelling<Arithmetic>{"half", "unaligned", "attention", "tf32",
                                                  "single"};

/// Above any device, and low enough that a few such sizes can be added up.
inline constexpr int64_t kMaxBytes = int64_t{1} << 56;

/// The compute capability from which a GPU has bfloat16 and flash attention.
inline constexpr int kAmpere = 80;

/// What a rank computes on. Its rates are those that it sustains, in a millisecond.
struct Device {
  std::string name;
  bool isCpu = false;
  /// With 0, its size is not known.
  int64_t memory = 0;
  /// Bytes of its own memory, and bytes to the other devices of its node.
  int64_t bandwidth = 1;
  int64_t peerBandwidth = 1;
  /// Operations, for each `Arithmetic`.
  std::array<int64_t, 5> rates{1, 1, 1, 1, 1};
  /// What a kernel takes before it does any work.
  Microseconds launch = 1;

  int64_t rate(Arithmetic arithmetic) const { return rates.at(static_cast<size_t>(arithmetic)); }

  bool operator==(const Device&) const = default;
};

} // namespace gradplan
