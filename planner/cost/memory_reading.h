#pragma once

#include <cstdint>

namespace gradplan {

/// What a live run's tensors take on one rank, in bytes. Peaks are since the previous reading.
struct MemoryReading {
  int64_t budget = 0;
  /// Now, without the saved tensors that could be evicted.
  int64_t level = 0;
  int64_t peak = 0;
  /// The highest level that no eviction could have lowered, as far as that is known.
  int64_t unavoidable = 0;
};

} // namespace gradplan
