#pragma once

#include <cstdint>
#include <functional>

namespace gradplan {

/// Counts the bytes of tensors on one device. Any thread may call it.
class Meter {
public:
  /// Called before memory is taken, on the thread that takes it. It may free tensors.
  using Listener = std::function<void()>;

  Meter() = default;
  virtual ~Meter() = default;
  Meter(const Meter&) = delete;
  Meter& operator=(const Meter&) = delete;

  /// With the allocation that the listener is hearing of, if its size is known.
  virtual int64_t inUse() const = 0;

  // The rest is for a meter that sees operators, and not their allocations.

  /// The most that has been in use since the meter was made, even between two looks, or else 0.
  virtual int64_t peak() const { return 0; }
  /// The most that may be taken before the listener is next called.
  virtual int64_t headroom() const { return 0; }
  /// The listener need be called only in a step, which lasts while any segment awaits backward.
  virtual void beginStep() {}
  virtual void endStep() {}
  /// In this step, operators may take this many times what they have before.
  virtual void expectGrowth(double /*factor*/) {}
};

} // namespace gradplan
