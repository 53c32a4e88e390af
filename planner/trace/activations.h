#pragma once

#include "planner/ir/parameter.h"
#include "planner/trace/values.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <llvm/ADT/MapVector.h>

namespace gradplan {

/// The memory that a recompute takes, of which what outlives it is what its segment saves.
class Activations {
public:
  /// Call for the outputs of operators at any depth, and for the inputs of outermost ones. An inner
  /// one can get new memory that no operator has returned.
  void note(llvm::ArrayRef<c10::IValue> values, bool isNew) {
    forEachTensor(values, [&](const at::Tensor& tensor) {
      if (!tensor.has_storage() || blocks_.count(storageOf(tensor)) > 0)
        return;
      // Asking a symbolic size for its value would take the GIL.
      const c10::SymInt size = tensor.storage().sym_nbytes();
      const int64_t bytes = isNew && !size.is_heap_allocated() ? size.as_int_unchecked() : 0;
      blocks_.insert({storageOf(tensor), {tensor.storage().getWeakStorageImpl(), bytes, isNew}});
    });
  }

  /// Call for operators at any depth, when their inputs have been noted.
  void noteWrites(const at::RecordFunction& call) {
    const std::optional<c10::OperatorName> name = call.operator_name();
    const auto op = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
    if (!op || op->schema().arguments().size() != call.inputs().size())
      return;
    for (size_t i = 0; i < call.inputs().size(); ++i) {
      if (!writesTo(op->schema(), i, inputsOf(call)))
        continue;
      forEachTensor(call.inputs()[i], [&](const at::Tensor& tensor) {
        const auto found = tensor.has_storage() ? blocks_.find(storageOf(tensor)) : blocks_.end();
        if (found != blocks_.end())
          found->second.isWritten = true;
      });
    }
  }

  /// Whether memory that was there before has been written to, and is still there.
  bool changesState() const {
    return llvm::any_of(llvm::make_second_range(blocks_), [](const Block& block) {
      return block.isWritten && !block.isNew && !block.storage.expired();
    });
  }

  /// Counts what is still in use, unless nothing has run since it last did. A reentrant segment
  /// `holdsOutput`, which the forward kept as well.
  void weigh(bool holdsOutput) {
    if (std::exchange(weighed_, blocks_.size()) == blocks_.size())
      return;
    bytes_ = 0;
    for (const auto& [address, block] : llvm::reverse(blocks_)) {
      if (block.bytes > 0 && !block.storage.expired() && !std::exchange(holdsOutput, false))
        bytes_ = std::min(bytes_ + block.bytes, kMaxSegmentBytes);
    }
  }

  int64_t bytes() const { return bytes_; }

private:
  struct Block {
    WeakStorage storage;
    /// Those that were there before count as empty.
    int64_t bytes;
    bool isNew;
    bool isWritten = false;
  };

  llvm::MapVector<const c10::StorageImpl*, Block> blocks_;
  size_t weighed_ = 0;
  int64_t bytes_ = 0;
};

} // namespace gradplan
