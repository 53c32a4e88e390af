#include "runtime/protocol/join_state.h"

#include <llvm/ADT/STLExtras.h>

#include <stdexcept>

namespace gradplan {

std::optional<JoinState> JoinState::announce(llvm::ArrayRef<const JoinPolicy*> policies,
                                             Presence own) {
  if (policies.empty())
    return std::nullopt;
  const JoinPolicy* leader = nullptr;
  for (const JoinPolicy* policy : policies)
    leader = policy->announceRound ? policy : leader;
  if (!leader)
    throw std::runtime_error("a wrapper must be the first of the joinables that Join is given");
  if (own != Presence::OutOfInputs)
    leader->announceRound();
  JoinState state;
  state.countsIdleRanks_ = leader->countsIdleRanks;
  return state;
}

void JoinState::count(llvm::ArrayRef<Presence> ranks) {
  if (llvm::is_contained(ranks, Presence::Wrapped) &&
      llvm::is_contained(ranks, Presence::Unwrapped)) {
    throw std::runtime_error(
        "some ranks ran a backward pass that no forward of the wrapper feeds, and others an "
        "ordinary one. If it is meant to be local, run it under no_sync(), or pass "
        "sync_unwrapped=False");
  }
  const auto isActive = [](Presence presence) { return presence != Presence::OutOfInputs; };
  const auto active = static_cast<int>(llvm::count_if(ranks, isActive));
  if (active == 0)
    throw std::runtime_error("every rank is out of inputs, so there is no round to take part in");
  divisor_ = countsIdleRanks_ ? static_cast<int>(ranks.size()) : active;
  firstActive_ = static_cast<int>(llvm::find_if(ranks, isActive) - ranks.begin());
  allHaveInputs_ = active == std::ssize(ranks);
}

void JoinState::conclude(const std::optional<JoinPolicy>& policy) const {
  if (!policy && !allHaveInputs_)
    throw std::runtime_error(
        "a rank is out of inputs, and the others train a wrapper that Join was not given");
  if (policy && policy->afterRound)
    policy->afterRound(firstActive_);
}

} // namespace gradplan
