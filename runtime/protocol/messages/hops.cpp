#include "runtime/protocol/messages/hops.h"

#include <bit>

namespace gradplan {

// A rank beyond the largest power of two hands its words to one below, and gets the result back.
llvm::SmallVector<Hop> hopsOf(int rank, int size) {
  const auto core = static_cast<int>(std::bit_floor(static_cast<unsigned>(size)));
  if (rank >= core)
    return {{.peer = rank - core, .receives = false}, {.peer = rank - core, .sends = false}};

  const bool hasGuest = rank < size - core;
  llvm::SmallVector<Hop> hops;
  if (hasGuest)
    hops.push_back({.peer = rank + core, .sends = false});
  for (int bit = 1; bit < core; bit *= 2)
    hops.push_back({.peer = rank ^ bit});
  if (hasGuest)
    hops.push_back({.peer = rank + core, .receives = false});
  return hops;
}

int nextHop(int rank, int target, int size) {
  const auto core = static_cast<int>(std::bit_floor(static_cast<unsigned>(size)));
  if (rank >= core)
    return rank - core;
  const int differing = rank ^ (target % core);
  return differing == 0 ? target : rank ^ (differing & -differing);
}

} // namespace gradplan
