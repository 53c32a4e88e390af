#include "passes/model_state.h"

#include <llvm/ADT/BitVector.h>

#include <map>

namespace gradplan {
namespace {

constexpr int64_t kLargestSmallBuffer = int64_t{25} << 20;
constexpr int64_t kSmallBuffersPerModel = 64;

} // namespace

void fitBuckets(const Findings& findings, int64_t room, bool gradientViews, Program& program) {
  const auto firstLate = llvm::find_if(program.buckets, [&](const Bucket& bucket) {
    // A tied table that is split keeps a copy of what it has sent.
    for (const ParameterId id : bucket.parameters())
      room -= findings.parameters[id].bytes() * (program.splits(id) ? 2 : 1);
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

int64_t smallBufferBytes(int64_t gradientBytes) {
  return std::clamp<int64_t>(gradientBytes / kSmallBuffersPerModel, 1, kLargestSmallBuffer);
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
