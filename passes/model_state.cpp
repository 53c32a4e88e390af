#include "passes/model_state.h"

#include "planner/cost/memory_model.h"

#include <llvm/ADT/BitVector.h>

namespace gradplan {

void fitBuckets(const Findings& findings, int64_t room, bool gradientViews, Program& program) {
  const auto firstLate = llvm::find_if(program.buckets, [&](const Bucket& bucket) {
    room -= bucketMemory(findings, program, bucket);
    return room < 0;
  });
  if (firstLate == program.buckets.end())
    return;
  if (gradientViews) {
    program.hasLazyBuckets = true;
    return;
  }
  llvm::BitVector isLate(findings.parameters.size());
  for (const Bucket& bucket : llvm::make_range(firstLate, program.buckets.end())) {
    for (const ParameterId id : bucket.parameters())
      isLate.set(id);
  }
  program.buckets.erase(firstLate, program.buckets.end());
  std::erase_if(program.rowExchanges, [&](const RowExchange& rows) { return isLate[rows.table]; });
  LateReduction& late = program.lateReductions.emplace_back(LateReason::NoRoom);
  for (const Completion& completion : findings.completions) {
    if (isLate[completion.parameter])
      late.operands.push_back({completion.parameter, completion.contributions});
  }
}

// The largest go first, each to the rank that has the least so far.
void assignOwners(llvm::ArrayRef<Parameter> parameters, const ParameterIds& ids, uint32_t ranks,
                  Sharding& sharding) {
  std::vector<ParameterIds> shares(ranks);
  std::vector<int64_t> loads(ranks);
  llvm::BitVector hasOwner(parameters.size());
  int64_t total = 0;
  const auto give = [&](ParameterId id, size_t owner) {
    shares[owner].push_back(id);
    loads[owner] += parameters[id].bytes();
    total += parameters[id].bytes();
    hasOwner.set(id);
  };
  for (const auto& [owner, members] : sharding.broadcasts) {
    for (const ParameterId id : members)
      give(id, owner);
  }
  ParameterIds largestFirst = ids;
  std::ranges::stable_sort(largestFirst, std::greater(),
                           [&](ParameterId id) { return parameters[id].bytes(); });
  for (const ParameterId id : largestFirst) {
    if (!hasOwner[id])
      give(id, std::ranges::min_element(loads) - loads.begin());
  }

  sharding.broadcasts.clear();
  for (uint32_t owner = 0; owner < ranks; ++owner) {
    for (ParameterIds& members : packWithin(parameters, shares[owner], smallBufferBytes(total)))
      sharding.broadcasts.push_back({owner, std::move(members)});
  }
}

} // namespace gradplan
