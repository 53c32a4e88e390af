#pragma once

#include "runtime/protocol/messages/hops.h"
#include "runtime/protocol/messages/wrapper_order.h"

#include <optional>

namespace gradplan {

/// Why a rank takes part in a round.
enum class Presence : uint8_t { Wrapped, Unwrapped, OutOfInputs };

/// The one message that may begin a round. All ranks fill in the same parts, and a round of one
/// wrapper outside `join()` usually needs none. Ranks merge theirs by `Combine::Max`.
struct Opening {
  /// If the group has several wrappers.
  std::optional<WrapperOrder> wrapperOrder;
  /// Inside `join()`: one for each rank, of which a rank sets only its own.
  std::vector<Presence> presences;

  Words encode();
  void decode(llvm::ArrayRef<int64_t> merged);
};

} // namespace gradplan
