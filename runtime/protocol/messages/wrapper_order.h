#pragma once

#include <llvm/ADT/ArrayRef.h>
#include <llvm/ADT/SmallVector.h>

#include <cstdint>
#include <vector>

namespace gradplan {

/// The message that opens a round on a group with several wrappers. It settles whose buckets go
/// and in which order, which no rank can know alone. Ranks merge theirs by the maximum of each
/// byte.
class WrapperOrder {
public:
  struct Entry {
    /// Garbage collection drops a wrapper at different moments on different ranks.
    bool dropped = false;
    bool syncs = false;
    /// Higher for a later forward.
    uint64_t lastForward = 0;
  };

  explicit WrapperOrder(llvm::ArrayRef<Entry> wrappers);

  llvm::MutableArrayRef<uint8_t> bytes() { return bytes_; }

  /// The wrappers that any rank syncs and all still have, the one that ran last first.
  llvm::SmallVector<size_t> launchOrder() const;

  bool isDroppedEverywhere(size_t wrapper) const { return at(wrapper, kAlive) == 0; }

private:
  enum Column : uint8_t { kAlive, kGone, kRecency, kColumns };

  uint8_t at(size_t wrapper, Column column) const { return bytes_[(wrapper * kColumns) + column]; }

  std::vector<uint8_t> bytes_;
};

} // namespace gradplan
