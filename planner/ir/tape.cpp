#include "planner/ir/tape.h"

#include "planner/ir/error.h"

namespace gradplan {

std::vector<bool> Tape::operatorsFor(llvm::ArrayRef<ValueId> wanted,
                                     llvm::function_ref<bool(ValueId)> isHeld) const {
  std::vector<bool> runs(operators.size());
  const auto require = [&](ValueId id) {
    if (const std::optional<uint32_t> producer = values[id].producer; producer && !isHeld(id))
      runs[*producer] = true;
  };
  llvm::for_each(wanted, require);
  for (size_t i = operators.size(); i-- > 0;) {
    if (runs[i])
      llvm::for_each(operators[i].inputs, require);
  }
  return runs;
}

size_t countTensors(llvm::ArrayRef<Eviction> evictions) {
  size_t count = 0;
  for (const Eviction& eviction : evictions)
    count += eviction.values.size();
  return count;
}

llvm::Error verify(const Tape& tape) {
  int64_t bytes = tape.obstacleBytes;
  for (const Tape::Value& value : tape.values) {
    if (value.producer >= tape.operators.size())
      return makeError("a value of a tape has no operator");
    bytes = std::min(bytes + value.bytes, kMaxBytes + 1);
  }
  Microseconds time = 0;
  for (uint32_t i = 0; i < tape.operators.size(); ++i) {
    const Tape::Operator& op = tape.operators[i];
    const auto isLater = [&](ValueId id) {
      return id >= tape.values.size() || tape.values[id].producer >= i;
    };
    if (op.time <= 0 || llvm::any_of(op.inputs, isLater))
      return makeError("operator {0} of a tape must take time, and read only earlier values", i);
    time = std::min(time + op.time, kMaxTime + 1);
  }
  if (bytes > kMaxBytes || time > kMaxTime)
    return makeError("a tape has more than 2^56 bytes or 2^40 microseconds");
  return llvm::Error::success();
}

} // namespace gradplan
