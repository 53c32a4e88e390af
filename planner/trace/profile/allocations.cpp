#include "planner/trace/profile/allocations.h"

namespace gradplan {
namespace {

int64_t storageBytes(const at::Tensor& tensor) {
  return static_cast<int64_t>(std::min<size_t>(tensor.storage().nbytes(), kMaxBytes));
}

} // namespace

void Allocations::addWeight(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  if (weights_.try_emplace(storage.unsafeGetStorageImpl(), storage.getWeakStorageImpl()).second)
    weightBytes_ = std::min(weightBytes_ + storageBytes(tensor), kMaxBytes);
}

Allocations::Block* Allocations::blockOf(const at::Tensor& tensor, uint32_t now, bool isInput) {
  const c10::StorageImpl* address = tensor.storage().unsafeGetStorageImpl();
  if (weights_.count(address) > 0)
    return nullptr;
  const auto [position, isNew] = positions_.try_emplace(address, blocks_.size());
  if (isNew) {
    blocks_.push_back({.allocation = {.madeAt = now}, .isInput = isInput});
    live_.emplace_back(tensor.storage().getWeakStorageImpl(), position->second);
  }
  Block& block = blocks_[position->second];
  block.allocation.bytes = std::max(block.allocation.bytes, storageBytes(tensor)); // It may grow.
  return &block;
}

void Allocations::noteInput(const at::Tensor& tensor, uint32_t now) {
  blockOf(tensor, now, /*isInput=*/true);
}

void Allocations::noteOutput(const at::Tensor& tensor, uint32_t now) {
  blockOf(tensor, now, /*isInput=*/false);
}

void Allocations::noteWorkspace(int64_t bytes, uint32_t now) {
  if (bytes > 0)
    blocks_.push_back({.allocation = {std::min(bytes, kMaxBytes), now, now + 1}});
}

void Allocations::noteGradient(const at::Tensor& tensor, uint32_t now) {
  if (Block* block = blockOf(tensor, now, /*isInput=*/true))
    block->allocation.gradientAt = block->allocation.gradientAt.value_or(now);
}

void Allocations::noteReusable(const at::Tensor& tensor, uint32_t now) {
  if (Block* block = blockOf(tensor, now, /*isInput=*/true))
    block->reusedAt = now;
}

void Allocations::collect(uint32_t now) {
  std::erase_if(live_, [&](const auto& entry) {
    const auto& [storage, position] = entry;
    if (!storage.expired())
      return false;
    Block& block = blocks_[position];
    block.allocation.freedAt = block.reusedAt == now - 1 ? now - 1 : now;
    positions_.erase(storage._unsafe_get_target());
    return true;
  });
}

std::vector<Allocation> Allocations::list() const {
  std::vector<Allocation> all;
  for (const Block& block : blocks_) {
    Allocation allocation = block.allocation;
    if (block.isInput && !allocation.freedAt)
      allocation.madeAt = 0;
    if (allocation.bytes > 0 && allocation.freedAt != allocation.madeAt)
      all.push_back(allocation);
  }
  std::ranges::stable_sort(all, {}, &Allocation::madeAt);
  return all;
}

} // namespace gradplan
