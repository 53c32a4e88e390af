#pragma once

#include "planner/ir/parameter.h"

namespace gradplan {

/// One operation's time on the link, from the start of backward.
struct Transfer {
  Microseconds readyAt = 0;
  Microseconds start = 0;
  Microseconds end = 0;
  int64_t bytes = 0;
};

/// How a step would go under one program.
struct StepPrediction {
  /// One for each of the program's buckets, and of its row exchanges.
  std::vector<Transfer> buckets;
  std::vector<Transfer> rowExchanges;
  /// The whole step, and the part of it that communication adds.
  Microseconds duration = 0;
  Microseconds exposed = 0;
};

/// What the cost model says of a plan. Reports print it.
struct Prediction {
  StepPrediction planned;
  StepPrediction withDdpBuckets;
};

} // namespace gradplan
