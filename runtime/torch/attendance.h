#pragma once

#include "runtime/torch/replica.h"

namespace gradplan {

/// Why a rank takes part in a round.
enum class Presence : uint8_t { Wrapped, Unwrapped, OutOfInputs };

/// Which ranks still have inputs, in a round of wrappers that expect uneven ones.
class Attendance {
public:
  /// A collective, unless none of the `replicas` expects uneven inputs. Then it returns nothing.
  static std::optional<Attendance> take(const Channel& channel, llvm::ArrayRef<Replica*> replicas,
                                        Presence own);

  /// What the sum of the gradients is divided by.
  int divisor() const { return divisor_; }

  /// A collective. Call it for each wrapper that the round synced, in order.
  void conclude(const Replica& replica) const;

private:
  int divisor_ = 0;
  int firstActive_ = 0;
  bool isFull_ = true;
};

} // namespace gradplan
