#include "runtime/memory/meters.h"

#include "runtime/memory/record/segment_scope.h"
#include "runtime/memory/virtual_hook.h"

#include <ATen/ops/empty.h>
#include <c10/core/AllocatorConfig.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <llvm/ADT/ScopeExit.h>
#include <llvm/Support/ManagedStatic.h>
#include <llvm/Support/MathExtras.h>

#include <pthread.h>
#include <sys/resource.h>

namespace gradplan {
namespace {

/// The trackers that allocations must be told to. It keeps none alive.
class Listeners {
public:
  void add(c10::Device device, const std::shared_ptr<MemoryTracker>& tracker) {
    const std::scoped_lock lock(mutex_);
    all_.emplace_back(device, tracker);
  }

  /// A copy, to be called with no lock held, since they free tensors and may end one another.
  auto on(bool (*isAllocatedOn)(c10::Device)) {
    llvm::SmallVector<std::shared_ptr<MemoryTracker>, 2> found;
    const std::scoped_lock lock(mutex_);
    std::erase_if(all_, [](const auto& entry) { return entry.second.expired(); });
    for (const auto& [device, weak] : all_) {
      if (auto tracker = isAllocatedOn(device) ? weak.lock() : nullptr)
        found.push_back(std::move(tracker));
    }
    return found;
  }

private:
  std::mutex mutex_;
  std::vector<std::pair<c10::Device, std::weak_ptr<MemoryTracker>>> all_;
};

/// Never destroyed: tensors outlive statics.
llvm::ManagedStatic<Listeners> listeners;

void makeRoomIn(MemoryTracker& tracker) {
  if (!tracker.makeRoom())
    SegmentScope::evictUnfinished(tracker);
}

/// Stands in front of torch's allocator. Sizes are kept aside, so that each block stays as it was.
class CountingAllocator : public c10::Allocator {
public:
  /// Never destroyed: tensors outlive statics.
  static CountingAllocator& get() {
    static auto* const instance = new CountingAllocator;
    return *instance;
  }

  c10::DataPtr allocate(size_t size) override {
    const auto bytes = static_cast<int64_t>(size);
    total += bytes;
    try {
      for (const auto& tracker :
           listeners->on([](c10::Device device) { return device.is_cpu(); })) {
        makeRoomIn(*tracker);
        tracker->noteAllocation();
      }
      void* data = base_->raw_allocate(size);
      if (data) {
        const std::scoped_lock lock(mutex_);
        sizes_[data] = bytes;
      }
      return {data, data, release, c10::kCPU};
    } catch (...) {
      total -= bytes;
      throw;
    }
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t size) const override {
    base_->copy_data(to, from, size);
  }

  std::atomic<int64_t> total = 0;

private:
  CountingAllocator() : base_(c10::GetCPUAllocator()) {
    // A data loader forks while other threads allocate. Its workers have no budget.
    pthread_atfork([] { get().mutex_.lock(); }, [] { get().mutex_.unlock(); },
                   [] {
                     get().mutex_.unlock();
                     std::construct_at(&*listeners);
                   });
    c10::SetCPUAllocator(this, /*priority=*/1);
  }

  /// oneDNN may also give back a block that it took before counting began.
  static void release(void* data) {
    CountingAllocator& self = get();
    int64_t bytes = 0;
    {
      const std::scoped_lock lock(self.mutex_);
      bytes = self.sizes_.lookup(data);
      self.sizes_.erase(data);
    }
    self.base_->raw_deallocate(data);
    self.total -= bytes;
  }

  c10::Allocator* base_;
  std::mutex mutex_;
  llvm::DenseMap<void*, int64_t> sizes_;
};

/// Of the tensors from before counting began, it knows only the weights and their gradients.
class CpuMeter : public Meter {
public:
  explicit CpuMeter(at::TensorList weights) {
    for (const at::Tensor& weight : weights) {
      noteIfOlder(weight);
      if (weight.is_leaf())
        noteIfOlder(weight.grad());
    }
    countOlder();
  }

  int64_t inUse() const override { return allocator_.total + olderBytes_; }
  void beginStep() override { countOlder(); }

private:
  void noteIfOlder(const at::Tensor& tensor) {
    if (tensor.defined() && tensor.is_cpu() && tensor.has_storage() &&
        storageOf(tensor)->_mutable_data_ptr_no_checks().get_deleter() != allocator_.raw_deleter())
      older_.try_emplace(storageOf(tensor), tensor.storage().getWeakStorageImpl(),
                         static_cast<int64_t>(tensor.storage().nbytes()));
  }

  void countOlder() {
    int64_t bytes = 0;
    for (const auto& [storage, size] : llvm::make_second_range(older_))
      bytes += storage.expired() ? 0 : size;
    olderBytes_ = bytes;
  }

  CountingAllocator& allocator_ = CountingAllocator::get();
  llvm::DenseMap<const c10::StorageImpl*, std::pair<WeakStorage, int64_t>> older_;
  std::atomic<int64_t> olderBytes_ = 0;
};

/// Null if the device's allocator keeps no count, as a pluggable one does not.
c10::DeviceAllocator* countingAllocatorOf(c10::Device device) {
  auto* allocator = dynamic_cast<c10::DeviceAllocator*>(c10::GetAllocator(device.type()));
  try {
    if (allocator)
      allocator->getDeviceStats(device.index());
    return allocator;
  } catch (const c10::Error&) {
    return nullptr;
  }
}

/// It reads the allocator's count, and never resets its statistics.
class DeviceMeter : public Meter {
public:
  DeviceMeter(c10::DeviceAllocator& allocator, c10::Device device)
      : allocator_(allocator), index_(device.index()) {}

  int64_t inUse() const override {
    return allocator_.getDeviceStats(index_).allocated_bytes.front().current + requested;
  }

  /// The allocation that this thread is about to make.
  static inline thread_local int64_t requested = 0;

private:
  c10::DeviceAllocator& allocator_;
  c10::DeviceIndex index_;
};

/// What the allocator adds to its count for this request.
int64_t roundedUp(size_t bytes) {
  constexpr size_t kLeastBlock = 512;
  bytes = std::clamp<size_t>(bytes, 1, kMaxBytes);
  const size_t divisions =
      c10::CachingAllocator::AcceleratorAllocatorConfig::roundup_power2_divisions(bytes);
  const size_t step = divisions > 1 ? std::bit_floor(bytes) / divisions : 0;
  return static_cast<int64_t>(llvm::alignTo(bytes, std::max(step, kLeastBlock)));
}

bool isCurrentAccelerator(c10::Device device) {
  return !device.is_cpu() && c10::impl::VirtualGuardImpl(device.type()).getDevice() == device;
}

c10::DataPtr (*allocateUnwatched)(c10::Allocator*, size_t) = nullptr;

c10::DataPtr allocateWatched(c10::Allocator* self, size_t bytes) {
  if (bytes == 0)
    return allocateUnwatched(self, bytes);
  const auto trackers = listeners->on(isCurrentAccelerator);
  {
    DeviceMeter::requested = roundedUp(bytes);
    const auto reset = llvm::make_scope_exit([] { DeviceMeter::requested = 0; });
    for (const auto& tracker : trackers)
      makeRoomIn(*tracker);
  }
  c10::DataPtr block;
  try {
    block = allocateUnwatched(self, bytes);
  } catch (const c10::OutOfMemoryError&) {
    bool hasFreed = false;
    for (const auto& tracker : trackers) {
      hasFreed |= SegmentScope::evictUnfinished(*tracker);
      hasFreed |= tracker->evictAll();
    }
    if (!hasFreed)
      throw;
    block = allocateUnwatched(self, bytes);
  }
  for (const auto& tracker : trackers)
    tracker->noteAllocation();
  return block;
}

std::unique_ptr<Meter> makeDeviceMeter(c10::Device device) {
  c10::DeviceAllocator* allocator = countingAllocatorOf(device);
  if (!allocator)
    return nullptr;
  auto meter = std::make_unique<DeviceMeter>(*allocator, device);
  // Under PYTORCH_NO_CUDA_MEMORY_CACHING, the count stays at 0.
  const at::Tensor probe = at::empty({1}, at::device(device));
  if (meter->inUse() == 0)
    return nullptr;
  // A process has one kind of accelerator, whose allocator cannot change once it has been used.
  static const bool kIsHooked = hookVirtual<c10::Allocator>(*allocator, &c10::Allocator::allocate,
                                                            allocateWatched, allocateUnwatched);
  return kIsHooked ? std::move(meter) : nullptr;
}

} // namespace

void countCpuMemory() {
  CountingAllocator::get();
}

std::shared_ptr<MemoryTracker> trackMemory(at::TensorList weights) {
  const c10::Device device = weights.front().device();
  auto tracker = std::make_shared<MemoryTracker>(
      device.is_cpu() ? std::make_unique<CpuMeter>(weights) : makeDeviceMeter(device));
  if (tracker->hasMeter())
    listeners->add(device, tracker);
  return tracker;
}

std::optional<int64_t> peakBytes(c10::Device device) {
  if (device.is_cpu()) {
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss * 1024;
  }
  c10::DeviceAllocator* allocator = countingAllocatorOf(device);
  if (!allocator)
    return std::nullopt;
  return allocator->getDeviceStats(device.index()).allocated_bytes.front().peak;
}

} // namespace gradplan
