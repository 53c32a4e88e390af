#include "planner/ir/program.h"

#include <llvm/Support/MathExtras.h>

#include <map>

namespace gradplan {

ParameterIds Bucket::parameters() const {
  ParameterIds ids(operands.size());
  llvm::transform(operands, ids.begin(), std::mem_fn(&Operand::parameter));
  return ids;
}

int64_t Bucket::bytes(llvm::ArrayRef<Parameter> model) const {
  return bytesOfAll(model, parameters());
}

int64_t Bucket::pieceBytes(llvm::ArrayRef<Parameter> model) const {
  const int64_t size = elementBytes(model[operands.front().parameter].dtype);
  int64_t packed = 0;
  for (const Operand& operand : operands)
    packed = slotBytes(packed) + model[operand.parameter].bytes();
  return static_cast<int64_t>(llvm::divideCeil(packed / size, pieces)) * size;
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

ParameterIds Program::withoutRoom() const {
  ParameterIds ids;
  for (const auto& [reason, operands] : lateReductions) {
    if (reason == LateReason::NoRoom)
      llvm::transform(operands, std::back_inserter(ids), std::mem_fn(&Operand::parameter));
  }
  return ids;
}

uint32_t piecesWithin(int64_t elements, DType dtype, int64_t capBytes) {
  const int64_t perPiece = std::max<int64_t>(capBytes / elementBytes(dtype), 1);
  return std::clamp<uint64_t>(llvm::divideCeil(elements, perPiece), 1, INT32_MAX);
}

int64_t smallBufferBytes(int64_t gradientBytes) {
  constexpr int64_t kLargestSmallBuffer = int64_t{25} << 20;
  constexpr int64_t kSmallBuffersPerModel = 64;
  return std::clamp<int64_t>(gradientBytes / kSmallBuffersPerModel, 1, kLargestSmallBuffer);
}

std::vector<ParameterIds> packWithin(llvm::ArrayRef<Parameter> parameters, ParameterIds ids,
                                     int64_t capBytes) {
  llvm::sort(ids);
  std::vector<ParameterIds> packs;
  // For each lane, the pack that is being filled and its bytes.
  std::map<std::pair<uint32_t, DType>, std::pair<size_t, int64_t>> open;
  for (const ParameterId id : ids) {
    const int64_t bytes = slotBytes(parameters[id].bytes());
    if (bytes >= capBytes) {
      packs.push_back({id});
      continue;
    }
    auto [entry, isFirst] = open.try_emplace(parameters[id].lane());
    auto& [pack, filled] = entry->second;
    if (isFirst || filled + bytes > capBytes) {
      entry->second = {packs.size(), 0};
      packs.emplace_back();
    }
    packs[pack].push_back(id);
    filled += bytes;
  }
  return packs;
}

} // namespace gradplan
