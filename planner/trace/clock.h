#pragma once

#include "planner/ir/parameter.h"

#include <ATen/record_function.h>

#include <atomic>
#include <chrono>
#include <functional>

namespace gradplan {

/// Where a tracer gets its times.
using Clock = std::function<Microseconds()>;

inline Microseconds wallClock() {
  const auto elapsed = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::microseconds>(elapsed).count();
}

/// Moves on by what each operator would take on an accelerator, going by its shapes alone. So it
/// works without weights, and the same step always takes the same time.
///
/// It counts the operators of all threads. At most one may exist at a time.
class ShapeClock {
public:
  explicit ShapeClock(double flopsPerSecond);
  ~ShapeClock();
  ShapeClock(const ShapeClock&) = delete;
  ShapeClock& operator=(const ShapeClock&) = delete;

  Microseconds now() const { return nanoseconds_ / 1000; }

private:
  static std::unique_ptr<at::ObserverContext> onStart(const at::RecordFunction& call);
  static void onEnd(const at::RecordFunction& call, at::ObserverContext* context);

  double flopsPerSecond_;
  std::atomic<int64_t> nanoseconds_ = 0;
  at::CallbackHandle callback_;
};

} // namespace gradplan
