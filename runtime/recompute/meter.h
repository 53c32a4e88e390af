#pragma once

#include <cstdint>
#include <functional>

namespace gradplan {

/// Counts the bytes of tensors on one device. Any thread may call it.
class Meter {
public:
  /// Called on the thread that allocates, with no lock of the allocator held, so they may free
  /// tensors.
  struct Listener {
    std::function<void()> beforeAllocation;
    /// Returns whether it has freed anything. The allocation is then tried again.
    std::function<bool()> afterFailure;
  };

  Meter() = default;
  virtual ~Meter() = default;
  Meter(const Meter&) = delete;
  Meter& operator=(const Meter&) = delete;

  /// Includes the allocation that the listener is being told of.
  virtual int64_t inUse() const = 0;
  /// The most that has been in use since the last call.
  virtual int64_t takePeak() = 0;
  /// A step lasts while any segment awaits backward.
  virtual void beginStep() {}
};

} // namespace gradplan
