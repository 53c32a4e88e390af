#pragma once

#include <llvm/ADT/SmallVector.h>

#include <cstdint>
#include <vector>

namespace gradplan {

/// One of the runtime's own small messages. All ranks give one of the same length.
using Words = std::vector<int64_t>;

/// How the ranks' words become one. With both, taking a word in twice does no harm.
enum class Combine : uint8_t { Or, Max };

/// One exchange with one other rank. What is received is combined into the message.
struct Hop {
  int peer = 0;
  bool sends = true;
  bool receives = true;
};

/// This rank's part in recursive doubling, after which every rank has every other's words.
/// It has at most log2(size) + 1 peers.
llvm::SmallVector<Hop> hopsOf(int rank, int size);

/// The peer to which `rank` hands a request for another rank. All routes take their links in one
/// order, so requests that wait for one another never form a cycle.
int nextHop(int rank, int target, int size);

} // namespace gradplan
