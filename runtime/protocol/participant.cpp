#include "runtime/protocol/participant.h"

namespace gradplan {

void Participant::noteForward(bool syncs) {
  static uint64_t forwardsInProcess = 0;
  lastForward_ = ++forwardsInProcess;
  if (syncs && armed_ == Armed::No)
    armed_ = Armed::ByForward;
}

void Participant::noteForwardInBackward() {
  if (role() == Role::Excluded)
    pass.mayNestRound |= syncFlag;
  else if (role() == Role::Unfed || role() == Role::Local)
    pass.role = syncFlag ? Role::Synced : Role::Local;
}

void Participant::beginPass(const PassRecord& record, bool mayAddToGradients) {
  pass.record = &record;
  if (mayAddToGradients)
    pass.role = armed_ == Armed::ForNextPass ? Role::Synced : Role::Unfed;
}

void Participant::feed(bool syncs) {
  pass.role = syncs || role() == Role::Synced ? Role::Synced : Role::Local;
}

bool Participant::reach(ParameterId id) {
  if (role() == Role::Excluded && !pass.mayNestRound)
    return false;
  pass.reached.push_back(id);
  return true;
}

void Participant::claimIfArmed(ReachesOwn reachesOwn) {
  if (role() == Role::Unfed && syncFlag && isArmed() && reachesOwn())
    pass.role = Role::Synced;
}

void Participant::claimUnfed(ReachesOwn reachesOwn, bool syncsUnwrapped) {
  if (role() == Role::Excluded && !pass.reached.empty())
    pass.role = Role::Synced;
  claimIfArmed(reachesOwn);
  if (role() == Role::Unfed && syncFlag && syncsUnwrapped && reachesOwn())
    pass.role = Role::Unwrapped;
}

void Participant::stayLocal() {
  if (role() == Role::Unwrapped)
    pass.role = Role::Missed;
}

void Participant::endPass() {
  if (syncs())
    armed_ = Armed::No;
  pass = {};
}

} // namespace gradplan
