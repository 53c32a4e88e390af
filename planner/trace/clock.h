#pragma once

#include "planner/ir/parameter.h"

#include <chrono>
#include <functional>

namespace gradplan {

/// Where a tracer gets its times.
using Clock = std::function<Microseconds()>;

inline Microseconds wallClock() {
  const auto elapsed = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::microseconds>(elapsed).count();
}

} // namespace gradplan
