// Device memory is host memory. Pages that nobody writes cost nothing, so a card may be larger than
// the host.

#include "tests/mock_cuda/mock.h"

#include <cuda.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <sys/mman.h>

namespace {

constexpr int kPinned = -1;
constexpr size_t kPage = 2 << 20;

struct Block {
  size_t bytes;
  int device;
};

struct Card {
  size_t used = 0;
  /// Of `cudaMallocAsync`, whose pool has no gaps here and caches nothing.
  size_t pooled = 0;
  size_t mostPooled = 0;

  size_t available() const {
    return mock::cardBytes() - (mock::setting("MOCK_CUDA_CONTEXT_MIB") << 20) - used;
  }
};

/// Never destroyed, since threads outlive main().
struct Memory {
  std::mutex mutex;
  std::map<const char*, Block> blocks;
  std::array<Card, mock::kMostDevices> cards;
}& memory = *new Memory; // NOLINT(bugprone-throwing-static-initialization)

bool charge(int device, size_t bytes) {
  const std::scoped_lock lock(memory.mutex);
  Card& card = memory.cards.at(device);
  if (bytes > card.available())
    return false;
  card.used += bytes;
  return true;
}

void refund(const Block& block) {
  const std::scoped_lock lock(memory.mutex);
  if (block.device != kPinned)
    memory.cards.at(block.device).used -= block.bytes;
}

void* mapBlock(size_t bytes, int device) {
  mock::useDevice();
  constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, kFlags, -1, 0);
  const std::scoped_lock lock(memory.mutex);
  memory.blocks[static_cast<char*>(start)] = {bytes, device};
  return start;
}

Block forgetBlock(void* start) {
  const std::scoped_lock lock(memory.mutex);
  const auto found = memory.blocks.extract(static_cast<char*>(start));
  return found ? found.mapped() : Block{0, kPinned};
}

bool isPageable(const void* pointer) {
  cudaPointerAttributes found{};
  cudaPointerGetAttributes(&found, pointer);
  return found.type == cudaMemoryTypeUnregistered;
}

/// Each page that a large copy wrote would take host memory.
bool isSkipped(size_t bytes) {
  return mock::isDryRun() && bytes >= (1 << 20);
}

} // namespace

// The names are NVIDIA's.
// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
extern "C" {

cudaError_t cudaMalloc(void** start, size_t bytes) {
  *start = nullptr;
  if (bytes == 0)
    return {};
  bytes = (bytes + kPage - 1) / kPage * kPage;
  if (!charge(mock::currentDevice(), bytes))
    return mock::fail(cudaErrorMemoryAllocation);
  *start = mapBlock(bytes, mock::currentDevice());
  return {};
}
cudaError_t cudaFree(void* start) {
  cudaDeviceSynchronize(); // As the real one does.
  const Block block = forgetBlock(start);
  munmap(start, block.bytes);
  refund(block);
  return {};
}
cudaError_t cudaHostAlloc(void** start, size_t bytes, unsigned) {
  *start = mapBlock(bytes, kPinned);
  return {};
}
cudaError_t cudaFreeHost(void* start) {
  return cudaFree(start);
}
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  mock::useDevice();
  const std::scoped_lock lock(memory.mutex);
  *free = memory.cards.at(mock::currentDevice()).available();
  *total = mock::cardBytes();
  return {};
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* pointer) {
  const std::scoped_lock lock(memory.mutex);
  *found = {};
  const auto next = memory.blocks.upper_bound(static_cast<const char*>(pointer));
  if (next == memory.blocks.begin())
    return {};
  if (const auto& [start, block] = *std::prev(next); pointer < start + block.bytes) {
    found->type = block.device == kPinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    found->device = std::max(block.device, 0);
    found->devicePointer = found->hostPointer = const_cast<void*>(pointer);
  }
  return {};
}

// Copies.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  if (isPageable(to) || isPageable(from))
    cudaStreamSynchronize(stream);
  else if (isSkipped(bytes))
    return {};
  mock::runInOrder(stream, [=] { std::memmove(to, from, bytes); });
  return {};
}
cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  cudaStreamSynchronize(nullptr);
  std::memmove(to, from, bytes);
  return {};
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  mock::runInOrder(stream, [=] { std::memset(to, value, isSkipped(bytes) ? 0 : bytes); });
  return {};
}

// What `expandable_segments` needs.
CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  *bytes = kPage;
  return {};
}
CUresult cuMemAddressReserve(CUdeviceptr* start, size_t bytes, size_t, CUdeviceptr,
                             unsigned long long) {
  *start = std::bit_cast<CUdeviceptr>(mapBlock(bytes, mock::currentDevice()));
  return {};
}
CUresult cuMemAddressFree(CUdeviceptr start, size_t) {
  munmap(std::bit_cast<void*>(start), forgetBlock(std::bit_cast<void*>(start)).bytes);
  return {};
}
CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes,
                     const CUmemAllocationProp* where, unsigned long long) {
  if (!charge(where->location.id, bytes))
    return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = reinterpret_cast<uintptr_t>(new Block{bytes, where->location.id});
  return {};
}
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  refund(*std::unique_ptr<Block>(std::bit_cast<Block*>(handle)));
  return {};
}
CUresult cuMemMap(CUdeviceptr, size_t, size_t, CUmemGenericAllocationHandle, unsigned long long) {
  return {};
}
CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc*, size_t) {
  return {};
}
CUresult cuMemUnmap(CUdeviceptr start, size_t bytes) {
  madvise(std::bit_cast<void*>(start), bytes, MADV_DONTNEED);
  return {};
}

// What `backend:cudaMallocAsync` needs.
cudaError_t cudaMallocAsync(void** start, size_t bytes, cudaStream_t) {
  if (!charge(mock::currentDevice(), bytes))
    return mock::fail(cudaErrorMemoryAllocation);
  *start = mapBlock(bytes, mock::currentDevice());
  const std::scoped_lock lock(memory.mutex);
  Card& card = memory.cards.at(mock::currentDevice());
  card.pooled += bytes;
  card.mostPooled = std::max(card.mostPooled, card.pooled);
  return {};
}
cudaError_t cudaFreeAsync(void* start, cudaStream_t stream) {
  const Block block = forgetBlock(start);
  refund(block);
  mock::runInOrder(stream, [=] { munmap(start, block.bytes); });
  const std::scoped_lock lock(memory.mutex);
  memory.cards.at(block.device).pooled -= block.bytes;
  return {};
}
cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* pool, int device) {
  *pool = reinterpret_cast<cudaMemPool_t>(&memory.cards.at(device));
  return {};
}
cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, cudaMemPoolAttr which, void* value) {
  const std::scoped_lock lock(memory.mutex);
  const Card& card = *reinterpret_cast<Card*>(pool);
  const bool isPeak =
      which == cudaMemPoolAttrUsedMemHigh || which == cudaMemPoolAttrReservedMemHigh;
  *static_cast<uint64_t*>(value) = isPeak ? card.mostPooled : card.pooled;
  return {};
}
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, cudaMemPoolAttr which, void*) {
  const std::scoped_lock lock(memory.mutex);
  if (Card& card = *reinterpret_cast<Card*>(pool); which == cudaMemPoolAttrUsedMemHigh)
    card.mostPooled = card.pooled;
  return {};
}
cudaError_t cudaDeviceGetGraphMemAttribute(int, cudaGraphMemAttributeType, void* value) {
  *static_cast<uint64_t*>(value) = 0;
  return {};
}
cudaError_t cudaDeviceSetGraphMemAttribute(int, cudaGraphMemAttributeType, void*) {
  return {};
}
cudaError_t cudaMemPoolTrimTo(cudaMemPool_t, size_t) {
  return {};
}

} // extern "C"
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
