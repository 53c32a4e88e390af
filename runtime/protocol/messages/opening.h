#pragma once

#include "runtime/protocol/messages/hops.h"

#include <llvm/ADT/ArrayRef.h>

namespace gradplan {

/// Why a rank takes part in a round.
enum class Presence : uint8_t { Wrapped, Unwrapped, OutOfInputs };

/// The one message that may begin a round. With several wrappers on a group, it settles whose
/// buckets go and in which order, which no rank can know alone. Inside `join()`, it says which
/// ranks have inputs. Otherwise it is empty.
class Opening {
public:
  struct Wrapper {
    /// Garbage collection drops a wrapper at different moments on different ranks.
    bool dropped = false;
    bool syncs = false;
    /// Higher for a later forward.
    uint64_t lastForward = 0;
  };

  /// Inside `join()` there is a presence for each rank, of which a rank sets only its own.
  Opening(llvm::ArrayRef<Wrapper> wrappers, llvm::ArrayRef<Presence> presences);

  /// Ranks merge theirs by `Combine::Max`.
  Words words;

  /// The wrappers that any rank syncs and all still have, the one that ran last first.
  llvm::SmallVector<size_t> launchOrder() const;
  bool isDroppedEverywhere(size_t wrapper) const { return listed_ > 0 && at(wrapper, kAlive) == 0; }
  std::vector<Presence> presences() const;

private:
  enum Column : uint8_t { kAlive, kGone, kRecency, kColumns };

  int64_t at(size_t wrapper, Column column) const { return words[(wrapper * kColumns) + column]; }

  /// A wrapper that is alone is not listed.
  size_t listed_;
};

} // namespace gradplan
