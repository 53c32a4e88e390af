#include "planner/ir/schedule.h"

#include "planner/ir/error.h"

#include <llvm/ADT/BitVector.h>

#include <limits>

namespace gradplan {
namespace {

int64_t divideUp(int64_t dividend, int64_t divisor) {
  return (dividend + divisor - 1) / divisor;
}

/// Each entry must name a declared parameter, and none the same one.
template <typename Entries>
llvm::Error verifyOnePerParameter(const Schedule& schedule, const Entries& entries,
                                  llvm::StringRef keyword) {
  llvm::BitVector seen(schedule.parameters.size());
  for (const auto& entry : entries) {
    if (entry.parameter >= seen.size())
      return makeError("'{0}' names parameter {1}, which is not declared", keyword,
                       entry.parameter);
    if (seen.test(entry.parameter))
      return makeError("'{0}' names '{1}' twice", keyword,
                       schedule.parameters[entry.parameter].name);
    seen.set(entry.parameter);
  }
  return llvm::Error::success();
}

llvm::Error verifyFindings(const Schedule& schedule) {
  for (const Segment& segment : schedule.segments) {
    for (const ParameterId id : segment.parameters) {
      if (id >= schedule.parameters.size())
        return makeError("a segment names parameter {0}, which is not declared", id);
    }
  }
  for (const DdpVerdict& verdict : schedule.verdicts) {
    if (verdict.parameter >= schedule.parameters.size())
      return makeError("'ddp' names a parameter that is not declared");
  }
  if (auto error = verifyOnePerParameter(schedule, schedule.shared, "shared"))
    return error;
  if (auto error = verifyOnePerParameter(schedule, schedule.unused, "unused"))
    return error;
  if (auto error = verifyOnePerParameter(schedule, schedule.tables, "table"))
    return error;
  for (const Table& table : schedule.tables) {
    const Parameter& parameter = schedule.parameters[table.parameter];
    if (parameter.shape.size() != 2 || parameter.elements() == 0)
      return makeError("table '{0}' must have rows and columns", parameter.name);
  }
  if (const auto& chains = schedule.chains;
      chains && (chains->count < 2 || chains->firstAt >= chains->lastAt ||
                 chains->lastAt >= schedule.duration))
    return makeError("'chains' must count two or more, which begin in turn before backward ends");
  return verifyOnePerParameter(schedule, schedule.completions, "complete");
}

llvm::Error verifyMember(const Parameter& parameter, const std::optional<Completion>& completion,
                         const Bucket& bucket, const Parameter& first) {
  if (!completion)
    return makeError("'{0}' has no 'complete' line", parameter.name);
  if (completion->sparse || parameter.dtype == DType::Opaque)
    return makeError("'{0}' has no dense gradient", parameter.name);
  if (parameter.lane() != first.lane())
    return makeError("'{0}' and '{1}' differ in type or device", first.name, parameter.name);
  if (completion->after > bucket.after)
    return makeError("'{0}' is complete only after {1} of the model's collectives, not {2}",
                     parameter.name, completion->after, bucket.after);
  return llvm::Error::success();
}

llvm::Error verifyBuckets(const Schedule& schedule) {
  std::vector<std::optional<Completion>> completions(schedule.parameters.size());
  for (const Completion& completion : schedule.completions)
    completions[completion.parameter] = completion;
  for (const Table& table : schedule.tables) {
    if (auto& completion = completions[table.parameter]; completion && table.split)
      completion->after = table.denseAfter;
  }

  llvm::BitVector placed(schedule.parameters.size());
  uint32_t after = 0;
  for (size_t i = 0; i < schedule.buckets.size(); ++i) {
    const Bucket& bucket = schedule.buckets[i];
    if (bucket.parameters.empty())
      return makeError("bucket {0} is empty", i);
    if (bucket.after < std::exchange(after, bucket.after))
      return makeError("bucket {0} follows fewer collectives than the bucket before it", i);

    int64_t elements = 0;
    for (const ParameterId id : bucket.parameters) {
      if (id >= placed.size())
        return makeError("bucket {0} names parameter {1}, which is not declared", i, id);
      const Parameter& parameter = schedule.parameters[id];
      if (placed.test(id))
        return makeError("bucket {0}: '{1}' is in a bucket already", i, parameter.name);
      placed.set(id);
      if (auto error = verifyMember(parameter, completions[id], bucket,
                                    schedule.parameters[bucket.parameters.front()]))
        return makeError("bucket {0}: {1}", i, llvm::toString(std::move(error)));
      elements += parameter.elements();
    }
    if (bucket.pieces == 0 || std::cmp_greater(bucket.pieces, std::max<int64_t>(elements, 1)))
      return makeError("bucket {0}: {1} elements cannot go in {2} pieces", i, elements,
                       bucket.pieces);
  }
  return llvm::Error::success();
}

} // namespace

int64_t Schedule::bytes(const Bucket& bucket) const {
  int64_t total = 0;
  for (const ParameterId id : bucket.parameters)
    total += parameters[id].bytes();
  return total;
}

int64_t Schedule::pieceBytes(const Bucket& bucket) const {
  const int64_t size = elementBytes(parameters[bucket.parameters.front()].dtype);
  int64_t packed = 0;
  for (const ParameterId id : bucket.parameters)
    packed = slotBytes(packed) + parameters[id].bytes();
  return divideUp(packed / size, bucket.pieces) * size;
}

uint32_t piecesWithin(int64_t elements, DType dtype, int64_t capBytes) {
  const int64_t perPiece = std::max<int64_t>(capBytes / elementBytes(dtype), 1);
  return std::clamp<int64_t>(divideUp(elements, perPiece), 1, std::numeric_limits<int32_t>::max());
}

llvm::Error verify(const Schedule& schedule) {
  if (auto error = verify(schedule.parameters))
    return error;
  if (auto error = verifyFindings(schedule))
    return error;
  return verifyBuckets(schedule);
}

} // namespace gradplan
