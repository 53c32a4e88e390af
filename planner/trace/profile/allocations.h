#pragma once

#include "planner/ir/profile.h"
#include "planner/trace/values.h"

#include <llvm/ADT/DenseMap.h>

namespace gradplan {

/// Follows the storages that a step uses. A weak reference shows when one is freed, on the meta
/// device too. Each `now` is the position of the kernel at hand, or else of the next.
class Allocations {
public:
  struct Block : Allocation {
    /// No operator has made it. It is taken to have been there from the start, if it stays.
    bool isInput = false;
    /// On a real device this kernel writes its result over it, if nothing else needs it.
    std::optional<uint32_t> reusedAt;
  };

  void addWeight(const at::Tensor& tensor) {
    if (weights_.try_emplace(storageOf(tensor), tensor.storage().getWeakStorageImpl()).second)
      weightBytes_ = std::min(weightBytes_ + bytesBehind(tensor), kMaxBytes);
  }

  int64_t weightBytes() const { return weightBytes_; }

  /// Returns the tensor's block, or null for a weight.
  Block* note(const at::Tensor& tensor, uint32_t now, bool isInput) {
    if (weights_.count(storageOf(tensor)) > 0)
      return nullptr;
    const auto [position, isNew] = positions_.try_emplace(storageOf(tensor), blocks_.size());
    if (isNew) {
      blocks_.push_back({{.madeAt = now}, isInput});
      live_.emplace_back(tensor.storage().getWeakStorageImpl(), position->second);
    }
    Block& block = blocks_[position->second];
    block.bytes = std::max(block.bytes, bytesBehind(tensor)); // It may grow.
    return &block;
  }

  void noteWorkspace(int64_t bytes, uint32_t now) {
    if (bytes > 0)
      blocks_.push_back({{std::min(bytes, kMaxBytes), now, now + 1}});
  }

  /// Ends the lifetimes of those that have been freed.
  void collect(uint32_t now) {
    std::erase_if(live_, [&](const auto& entry) {
      const auto& [storage, position] = entry;
      if (!storage.expired())
        return false;
      blocks_[position].freedAt = blocks_[position].reusedAt == now - 1 ? now - 1 : now;
      positions_.erase(storage._unsafe_get_target());
      return true;
    });
  }

  std::vector<Allocation> list() const {
    std::vector<Allocation> all;
    for (Block block : blocks_) {
      if (block.isInput && !block.freedAt)
        block.madeAt = 0;
      if (block.bytes > 0 && block.freedAt != block.madeAt)
        all.push_back(block);
    }
    std::ranges::stable_sort(all, {}, &Allocation::madeAt);
    return all;
  }

private:
  static int64_t bytesBehind(const at::Tensor& tensor) {
    return static_cast<int64_t>(std::min<size_t>(tensor.storage().nbytes(), kMaxBytes));
  }

  std::vector<Block> blocks_;
  std::vector<std::pair<WeakStorage, size_t>> live_;
  llvm::DenseMap<const c10::StorageImpl*, size_t> positions_;
  llvm::DenseMap<const c10::StorageImpl*, std::optional<WeakStorage>> weights_;
  int64_t weightBytes_ = 0;
};

} // namespace gradplan
