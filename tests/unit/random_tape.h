#pragma once

#include "planner/ir/tape.h"

#include <random>

namespace gradplan {

/// Its first value is an input, and each operator has one result or two.
inline Tape randomTape(std::mt19937& random, int mostOperators) {
  const auto between = [&](int64_t least, int64_t most) {
    return std::uniform_int_distribution<int64_t>(least, most)(random);
  };
  Tape tape{.values = {{}}};
  for (int64_t left = between(1, mostOperators); left > 0; --left) {
    Tape::Operator op{.name = "op", .time = between(1, 50)};
    for (int64_t inputs = between(0, 3); inputs > 0; --inputs)
      op.inputs.push_back(between(0, std::ssize(tape.values) - 1));
    for (int64_t results = between(0, 4) == 0 ? 2 : 1; results > 0; --results)
      tape.values.push_back({between(1, 100), tape.operators.size(), between(0, 1) == 0});
    tape.operators.push_back(std::move(op));
  }
  return tape;
}

} // namespace gradplan
