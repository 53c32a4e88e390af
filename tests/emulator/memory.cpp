#include "tests/emulator/memory.h"

#include "tests/emulator/device.h"

#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <set>

namespace emulator {
namespace {

/// Turns a host address into a device address, and back. Host code that reads through a device
/// address crashes, as it would with a GPU's.
void* otherSide(const void* address) {
  constexpr uintptr_t kDeviceBit = uintptr_t{1} << 62;
  return std::bit_cast<void*>(std::bit_cast<uintptr_t>(address) ^ kDeviceBit);
}

bool conflict(const Access& first, const Access& second) {
  return (first.writes || second.writes) && first.begin < second.end && second.begin < first.end;
}

/// Whether checking later accesses against `newer` finds all that `older` would.
bool supersedes(const Access& newer, const Access& older) {
  const bool readsAgain =
      !older.writes && !older.transfer && older.kernel.stream == newer.kernel.stream;
  return newer.begin <= older.begin && older.end <= newer.end && (newer.writes || readsAgain);
}

} // namespace

struct Memory::Block {
  c10::Storage host;
  /// Kept here because a kernel that resizes `host` changes its own.
  void* address;
  StreamKey owner;
  std::set<StreamKey> recorded;
  std::vector<Access> accesses;
};

c10::DataPtr Memory::allocate(size_t bytes) {
  return adopt(c10::Storage({}, bytes, c10::GetCPUAllocator(), /*resizable=*/true), kDeviceType);
}

void Memory::copy_data(void* to, const void* from, size_t bytes) const {
  std::memcpy(otherSide(to), otherSide(from), bytes);
}

c10::DataPtr Memory::adopt(const c10::Storage& host, c10::Device device) {
  const c10::Stream stream = currentStream(device);
  const StreamKey owner = keyOf(stream);
  const size_t bytes = host.nbytes();
  // The owner's earlier kernels may still be using the block under its previous name.
  const Kernel previousUser{"its allocation", owner, timeline().record(owner).ticks[owner]};
  const Access allocation{previousUser, /*writes=*/true, 0, bytes};

  const std::scoped_lock lock(mutex_);
  auto* block = new Block{host, otherSide(host.data()), owner, {}, {allocation}};
  blocks_[block->address] = block;
  return {block->address, block, release, stream.device()};
}

void Memory::release(void* context) {
  const std::unique_ptr<Block> block(static_cast<Block*>(context));
  Memory& self = memory();
  const std::scoped_lock lock(self.mutex_);
  // Empty blocks share an address, and a resized block's may have been given out again.
  const auto found = self.blocks_.find(block->address);
  if (found != self.blocks_.end() && found->second == block.get())
    self.blocks_.erase(found);
  for (const Access& access : block->accesses) {
    if (access.kernel.stream != block->owner && !block->recorded.contains(access.kernel.stream))
      timeline().requireBeforeReuse(block->owner, access.kernel);
  }
}

Memory::Block& Memory::blockOf(const c10::DataPtr& pointer) {
  if (pointer.get_deleter() == release)
    return *static_cast<Block*>(pointer.get_context());
  // Pickling wraps a storage's bare address with `from_blob`.
  std::unique_lock lock(mutex_);
  const auto found = blocks_.find(pointer.get());
  Block* block = found == blocks_.end() ? nullptr : found->second;
  lock.unlock();
  TORCH_CHECK(block, "emu: this memory is from another allocator");
  return *block;
}

c10::Storage Memory::hostStorage(const c10::DataPtr& pointer) {
  return blockOf(pointer).host;
}

void Memory::touch(const c10::DataPtr& pointer, const Access& access) {
  std::vector<Access>& accesses = blockOf(pointer).accesses;
  Transfers awaited;
  {
    const std::scoped_lock lock(mutex_);
    for (const Access& earlier : accesses) {
      if (!conflict(earlier, access))
        continue;
      timeline().requireOrder("race", earlier.kernel, access.kernel);
      if (earlier.transfer && earlier.transfer != access.transfer)
        awaited.push_back(earlier.transfer);
    }
    std::erase_if(accesses, [&](const Access& earlier) { return supersedes(access, earlier); });
    accesses.push_back(access);
  }
  for (const auto& transfer : awaited)
    transfer->wait();
}

void Memory::recordStream(const c10::DataPtr& pointer, StreamKey stream) {
  if (pointer.get_deleter() != release)
    return; // As CUDA's allocator does with memory that it did not allocate.
  const std::scoped_lock lock(mutex_);
  static_cast<Block*>(pointer.get_context())->recorded.insert(stream);
}

void Memory::recordStream(const c10::DataPtr& pointer, c10::Stream stream) {
  recordStream(pointer, keyOf(stream));
}

Memory& memory() {
  static auto* const instance = new Memory; // Never destroyed: tensors outlive statics.
  return *instance;
}

} // namespace emulator
