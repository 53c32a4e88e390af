#include "runtime/torch/attendance.h"

#include "runtime/torch/collective_tap.h"

namespace gradplan {

bool Attendance::allowsMeetings(llvm::ArrayRef<Replica*> replicas, const Channel& channel) {
  return llvm::all_of(replicas, [&](const Replica* replica) {
    const std::optional<UnevenInputs>& policy = replica->unevenInputs();
    return !policy || (policy->saysWhenOutOfInputs && channel.side());
  });
}

std::optional<Attendance> Attendance::announce(llvm::ArrayRef<Replica*> replicas, Presence own) {
  bool isExpected = false;
  const UnevenInputs* leader = nullptr;
  for (const Replica* replica : replicas) {
    const std::optional<UnevenInputs>& policy = replica->unevenInputs();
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
  Attendance attendance;
  attendance.countsIdleRanks_ = leader->countsIdleRanks;
  return attendance;
}

void Attendance::count(llvm::ArrayRef<Presence> ranks) {
  TORCH_CHECK(!llvm::is_contained(ranks, Presence::Wrapped) ||
                  !llvm::is_contained(ranks, Presence::Unwrapped),
              "some ranks ran a backward pass that no forward of the wrapper feeds, and others an "
              "ordinary one. If it is meant to be local, run it under no_sync(), or pass "
              "sync_unwrapped=False");

  const auto isActive = [](Presence presence) { return presence != Presence::OutOfInputs; };
  const auto active = static_cast<int>(llvm::count_if(ranks, isActive));
  TORCH_CHECK(active > 0, "every rank is out of inputs, so there is no round to take part in");
  divisor_ = countsIdleRanks_ ? static_cast<int>(ranks.size()) : active;
  firstActive_ = static_cast<int>(llvm::find_if(ranks, isActive) - ranks.begin());
  isFull_ = active == std::ssize(ranks);
}

void Attendance::conclude(const Replica& replica) const {
  const std::optional<UnevenInputs>& policy = replica.unevenInputs();
  TORCH_CHECK(policy || isFull_, "a rank is out of inputs, and the others train a wrapper that "
                                 "Join was not given");
  const OwnCollectives ours;
  if (policy && policy->afterRound)
    policy->afterRound(firstActive_);
}

} // namespace gradplan
