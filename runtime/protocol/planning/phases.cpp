#include "runtime/protocol/planning/phases.h"

#include "runtime/protocol/messages/status.h"

namespace gradplan {

Phase phaseOf(llvm::ArrayRef<uint8_t> facts, uint64_t contributions) {
  Phase phase = digest(contributions);
  for (size_t id = 0; id < facts.size(); ++id) {
    if (needsMean(facts[id]))
      phase = digest(phase + id);
  }
  return phase;
}

void PhaseCycle::observe(Phase phase) {
  for (uint32_t period = 1; period <= kLongestPeriod && period <= rounds_; ++period)
    kept_[period] = ago(period) == phase ? kept_[period] + 1 : 0;
  history_[rounds_++ % kLongestPeriod] = phase;
}

// The period that explains the most rounds wins: twenty steps of a critic are not a steady job if
// a generator's has always followed.
std::optional<Phase> PhaseCycle::expected() const {
  uint32_t best = 1;
  for (uint32_t period = 2; period <= kLongestPeriod; ++period) {
    if (kept_[period] >= period + kProofRounds && kept_[period] > kept_[best])
      best = period;
  }
  return best > 1 ? std::optional(ago(best)) : std::nullopt;
}

} // namespace gradplan
