#include "planner/ir/program.h"

#include <llvm/ADT/STLExtras.h>

#include <limits>

namespace gradplan {
namespace {

int64_t divideUp(int64_t dividend, int64_t divisor) {
  return (dividend + divisor - 1) / divisor;
}

} // namespace

ParameterIds Bucket::parameters() const {
  ParameterIds ids(operands.size());
  llvm::transform(operands, ids.begin(), std::mem_fn(&Operand::parameter));
  return ids;
}

int64_t Bucket::bytes(llvm::ArrayRef<Parameter> model) const {
  int64_t total = 0;
  for (const Operand& operand : operands)
    total += model[operand.parameter].bytes();
  return total;
}

int64_t Bucket::pieceBytes(llvm::ArrayRef<Parameter> model) const {
  const int64_t size = elementBytes(model[operands.front().parameter].dtype);
  int64_t packed = 0;
  for (const Operand& operand : operands)
    packed = slotBytes(packed) + model[operand.parameter].bytes();
  return divideUp(packed / size, pieces) * size;
}

CheckpointReason reasonAfter(llvm::ArrayRef<Eviction> evictions, size_t taken) {
  if (taken == 0)
    return CheckpointReason::Fits;
  if (evictions[taken - 1].isRerun())
    return CheckpointReason::Rerun;
  return countTensors(evictions.drop_front(taken)) > 0 ? CheckpointReason::Partly
                                                       : CheckpointReason::NoRoom;
}

bool Program::splits(ParameterId table) const {
  return llvm::any_of(rowExchanges, [&](const RowExchange& rows) { return rows.table == table; });
}

uint32_t piecesWithin(int64_t elements, DType dtype, int64_t capBytes) {
  const int64_t perPiece = std::max<int64_t>(capBytes / elementBytes(dtype), 1);
  return std::clamp<int64_t>(divideUp(elements, perPiece), 1, std::numeric_limits<int32_t>::max());
}

} // namespace gradplan
