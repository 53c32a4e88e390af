#pragma once

#include <llvm/ADT/ArrayRef.h>

#include <array>
#include <cstdint>
#include <optional>

namespace gradplan {

/// Tells one kind of round from another.
using Phase = uint64_t;

/// Takes merged facts and a merged digest of the contributions, so that all ranks get the same.
Phase phaseOf(llvm::ArrayRef<uint8_t> facts, uint64_t contributions);

/// Notices when rounds go in a cycle, as a GAN's or a multi-task job's do.
class PhaseCycle {
public:
  static constexpr uint32_t kLongestPeriod = 32;
  /// A cycle must come round whole and last this much longer, which chance rarely does.
  static constexpr uint32_t kProofRounds = 8;

  void observe(Phase phase);

  /// The next round's phase, if rounds go in a cycle of more than one.
  std::optional<Phase> expected() const;

private:
  Phase ago(uint64_t rounds) const { return history_[(rounds_ - rounds) % kLongestPeriod]; }

  std::array<Phase, kLongestPeriod> history_{};
  uint64_t rounds_ = 0;
  /// For each period, how many rounds in a row have kept to it.
  std::array<uint64_t, kLongestPeriod + 1> kept_{};
};

} // namespace gradplan
