#pragma once

#include "runtime/protocol/opening.h"
#include "runtime/torch/replica.h"

namespace gradplan {

/// Which ranks still have inputs, in a round of wrappers that expect uneven ones.
class Attendance {
public:
  /// Whether ranks that are out of inputs, if there can be any, come to the others' meetings.
  static bool allowsMeetings(llvm::ArrayRef<Replica*> replicas, const Channel& channel);

  /// Tells the ranks that are out of inputs of the round. Returns nothing, and tells nobody, if
  /// none of the `replicas` expects uneven inputs.
  static std::optional<Attendance> announce(llvm::ArrayRef<Replica*> replicas, Presence own);

  /// Takes each rank's answer.
  void count(llvm::ArrayRef<Presence> ranks);

  /// What the sum of the gradients is divided by.
  int divisor() const { return divisor_; }

  /// Whether every rank still has inputs.
  bool isFull() const { return isFull_; }

  /// A collective. Call it for each wrapper that the round synced, in order.
  void conclude(const Replica& replica) const;

private:
  bool countsIdleRanks_ = true;
  int divisor_ = 0;
  int firstActive_ = 0;
  bool isFull_ = true;
};

} // namespace gradplan
