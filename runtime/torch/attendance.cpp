#include "runtime/torch/attendance.h"

#include "runtime/torch/collective_tap.h"

namespace gradplan {

std::optional<Attendance> Attendance::take(const Channel& channel,
                                           llvm::ArrayRef<Replica*> replicas, Presence own) {
  bool isExpected = false;
  const UnevenInputs* leader = nullptr;
  for (const Replica* replica : replicas) {
    const std::optional<UnevenInputs>& policy = replica->unevenInputs;
    isExpected |= policy.has_value();
    leader = policy && policy->announceRound ? &*policy : leader;
  }
  if (!isExpected)
    return std::nullopt;
  TORCH_CHECK(leader, "a wrapper must be the first of the joinables that Join is given");
  if (own != Presence::OutOfInputs) {
    const OwnCollectives ours;
    leader->announceRound();
  }

  std::vector<Presence> ranks;
  for (const auto& rank : channel.gatherNumbers({static_cast<int64_t>(own)}))
    ranks.push_back(static_cast<Presence>(rank[0]));
  TORCH_CHECK(!llvm::is_contained(ranks, Presence::Wrapped) ||
                  !llvm::is_contained(ranks, Presence::Unwrapped),
              "some ranks ran a backward pass that no forward of the wrapper feeds, and others an "
              "ordinary one. If it is meant to be local, run it under no_sync(), or pass "
              "sync_unwrapped=False");

  const auto isActive = [](Presence presence) { return presence != Presence::OutOfInputs; };
  const auto active = static_cast<int>(llvm::count_if(ranks, isActive));
  TORCH_CHECK(active > 0, "every rank is out of inputs, so there is no round to take part in");
  Attendance attendance;
  attendance.divisor_ = leader->countsIdleRanks ? channel.size() : active;
  attendance.firstActive_ = static_cast<int>(llvm::find_if(ranks, isActive) - ranks.begin());
  attendance.isFull_ = active == channel.size();
  return attendance;
}

void Attendance::conclude(const Replica& replica) const {
  const std::optional<UnevenInputs>& policy = replica.unevenInputs;
  TORCH_CHECK(policy || isFull_, "a rank is out of inputs, and the others train a wrapper that "
                                 "Join was not given");
  const OwnCollectives ours;
  if (policy && policy->afterRound)
    policy->afterRound(firstActive_);
}

} // namespace gradplan
