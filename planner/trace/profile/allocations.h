#pragma once

#include "planner/ir/profile.h"

#include <ATen/core/Tensor.h>
#include <llvm/ADT/DenseMap.h>

namespace gradplan {

/// Follows the storages that a step uses. A weak reference shows when one is freed, on the meta
/// device too. Each `now` is the position of the kernel at hand, or else of the next.
class Allocations {
public:
  void addWeight(const at::Tensor& tensor);
  int64_t weightBytes() const { return weightBytes_; }

  /// One that no operator has made is taken to have been there from the start, if it stays.
  void noteInput(const at::Tensor& tensor, uint32_t now);
  void noteOutput(const at::Tensor& tensor, uint32_t now);
  void noteWorkspace(int64_t bytes, uint32_t now);
  void noteGradient(const at::Tensor& tensor, uint32_t now);
  /// On a real device the kernel writes its result over this input, if nothing else needs it.
  void noteReusable(const at::Tensor& tensor, uint32_t now);

  /// Ends the lifetimes of those that have been freed.
  void collect(uint32_t now);

  std::vector<Allocation> list() const;

private:
  using Storage = c10::weak_intrusive_ptr<c10::StorageImpl>;

  struct Block {
    Allocation allocation;
    bool isInput = false;
    std::optional<uint32_t> reusedAt;
  };

  /// Null for a weight.
  Block* blockOf(const at::Tensor& tensor, uint32_t now, bool isInput);

  std::vector<Block> blocks_;
  /// The weak references also keep their addresses from being used again.
  std::vector<std::pair<Storage, size_t>> live_;
  llvm::DenseMap<const c10::StorageImpl*, size_t> positions_;
  llvm::DenseMap<const c10::StorageImpl*, std::optional<Storage>> weights_;
  int64_t weightBytes_ = 0;
};

} // namespace gradplan
