#pragma once

#include "planner/trace/values.h"

#include <ATen/record_function.h>
#include <llvm/ADT/DenseMap.h>

namespace gradplan {

/// The memory that a recompute takes, of which what outlives it is what its segment saves.
class Activations {
public:
  /// Call for outermost operators. An inner one can get new memory that no operator has returned.
  void noteInputs(const at::RecordFunction& call);
  /// Call for those at any depth.
  void noteOutputs(const at::RecordFunction& call);
  /// Call for those at any depth, when their inputs have been noted.
  void noteWrites(const at::RecordFunction& call);

  /// Whether memory that was there before has been written to, and is still there.
  bool changesState() const;

  /// Counts what is still in use, unless nothing has run since it last did. A reentrant segment
  /// `holdsOutput`, which the forward kept as well.
  void weigh(bool holdsOutput);
  int64_t bytes() const { return bytes_; }

private:
  struct Block {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    int64_t bytes;
    bool isNew;
    bool isWritten = false;
  };

  void note(const c10::IValue& value, bool isNew);

  /// Those that were there before count as empty. A weak pointer keeps an address from reuse.
  std::vector<Block> blocks_;
  llvm::DenseMap<const c10::StorageImpl*, size_t> positions_;
  size_t weighed_ = 0;
  int64_t bytes_ = 0;
};

} // namespace gradplan
