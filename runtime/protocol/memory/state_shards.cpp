#include "runtime/protocol/memory/state_shards.h"

#include "passes/model_state.h"

#include <llvm/ADT/DenseSet.h>

namespace gradplan {

std::optional<WholeReason> StateShards::beginStep(Session& session, const StepVote& vote) {
  enum Field : uint8_t { kOptimizer, kSettings, kHasLoaded, kIsNew, kIsLocal, kSerial, kFields };
  uint64_t settings = vote.settings;
  for (const ParameterId id : vote.stepped)
    settings = digest(settings) + id;
  Words own{static_cast<int64_t>(digest(vote.optimizer) + (hasStepped() ? serial : 0)),
            static_cast<int64_t>(settings),
            vote.hasLoaded ? 1 : 0,
            hasStepped() ? 0 : 1,
            vote.isAveraged ? 0 : 1,
            serial};
  for (int field = 0; field < kFields; ++field)
    own.push_back(~own[field]); // The greatest complement gives the least value.

  Words most;
  const auto differs = [&](Field field) { return most[field] != ~most[kFields + field]; };
  // Another rank may first step a new optimizer that it alone has. That one stays whole.
  do {
    if (!session.meetFor(Meeting::OptimizerStep))
      return WholeReason::NotOnAllRanks;
    most = session.transport().maxOverRanks(own);
  } while (differs(kIsNew) && hasStepped());

  if (differs(kOptimizer) || differs(kIsNew))
    return WholeReason::NotOnAllRanks;
  if (most[kIsLocal] == 1)
    return WholeReason::NotAveraged;
  if (differs(kHasLoaded))
    return WholeReason::LoadedAlone;
  if (differs(kSettings))
    return WholeReason::Differs;
  serial = most[kSerial];
  steps_ += 1;
  assign(vote.stepped, session.transport().size());
  return std::nullopt;
}

void StateShards::assign(const ParameterIds& stepped, int ranks) {
  if (!llvm::all_of(stepped, [&](ParameterId id) { return owners_.count(id) > 0; })) {
    assignOwners(parameters_, stepped, ranks, sharding_);
    for (const auto& [owner, members] : sharding_.broadcasts) {
      for (const ParameterId id : members)
        owners_[id] = static_cast<int>(owner);
    }
  }
  const llvm::DenseSet<ParameterId> isStepped(stepped.begin(), stepped.end());
  due_ = sharding_.broadcasts;
  for (Broadcast& broadcast : due_)
    std::erase_if(broadcast.parameters, [&](ParameterId id) { return !isStepped.contains(id); });
  std::erase_if(due_, [](const Broadcast& broadcast) { return broadcast.parameters.empty(); });
}

std::optional<int> StateShards::ownerOf(ParameterId id) const {
  const auto found = owners_.find(id);
  return found == owners_.end() ? std::nullopt : std::optional(found->second);
}

} // namespace gradplan
