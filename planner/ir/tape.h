#pragma once

#include "planner/ir/parameter.h"

#include <llvm/ADT/SmallVector.h>

namespace gradplan {

using ValueId = uint32_t;

/// The operators of one call of a segment, in the order in which they ran.
struct Tape {
  /// One state of one storage. A view is no new value, and a write in place makes one.
  struct Value {
    int64_t bytes = 0;
    /// Empty for an input, which is anything that no operator of the tape can make again.
    std::optional<uint32_t> producer;
    /// Backward reads it.
    bool isSaved = false;

    bool operator==(const Value&) const = default;
  };

  struct Operator {
    std::string name;
    /// From its shapes, on a typical device. Only its ratio to the tape's other times counts.
    Microseconds time = 1;
    llvm::SmallVector<ValueId, 4> inputs;

    bool operator==(const Operator&) const = default;
  };

  std::vector<Operator> operators;
  std::vector<Value> values;
  /// What ran in the segment and cannot be replayed, and the bytes of its results that must stay.
  std::vector<std::string> obstacles;
  int64_t obstacleBytes = 0;
  /// The segment is the script's own checkpoint, which frees those bytes if it runs as written.
  bool canRerun = false;

  /// The operators that make the `wanted` values again, from inputs and from what `isHeld`.
  std::vector<bool> operatorsFor(llvm::ArrayRef<ValueId> wanted,
                                 llvm::function_ref<bool(ValueId)> isHeld) const;

  bool operator==(const Tape&) const = default;
};

/// One step from keeping all of a segment's saved values to keeping none.
struct Eviction {
  /// Empty for the step after which the script's own checkpoint runs as written.
  std::vector<ValueId> values;
  int64_t bytes = 0;
  /// What it adds to the recompute.
  Microseconds time = 0;

  bool isRerun() const { return values.empty(); }

  bool operator==(const Eviction&) const = default;
};

/// How many saved tensors these evict.
size_t countTensors(llvm::ArrayRef<Eviction> evictions);

llvm::Error verify(const Tape& tape);

} // namespace gradplan
