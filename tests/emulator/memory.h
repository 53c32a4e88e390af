#pragma once

#include "tests/emulator/timeline.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/Storage.h>

namespace emulator {

/// A kernel's use of a range of one block's bytes.
struct Access {
  Kernel kernel;
  bool writes = false;
  size_t begin = 0;
  size_t end = 0;
  /// Only for a collective.
  std::shared_ptr<Transfer> transfer;
};

/// The devices' memory, under the rules of CUDA's caching allocator: a block belongs to the stream
/// that allocated it, which may reuse it as soon as it is freed. Any thread may call it.
class Memory : public c10::DeviceAllocator {
public:
  c10::DataPtr allocate(size_t bytes) override;
  void copy_data(void* to, const void* from, size_t bytes) const override;

  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t /*pool*/) override {}
  void recordStream(const c10::DataPtr& pointer, c10::Stream stream) override;
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex /*device*/) override {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "emu: it does not count its memory");
  }
  void resetAccumulatedStats(c10::DeviceIndex /*device*/) override {}
  void resetPeakStats(c10::DeviceIndex /*device*/) override {}

  /// Makes a block of the device's current stream out of a CPU storage.
  c10::DataPtr adopt(const c10::Storage& host, c10::Device device);
  /// The CPU storage with the block's bytes. An alias of it adds no reference to the device's
  /// storage, whose count decides whether autograd steals a gradient.
  c10::Storage hostStorage(const c10::DataPtr& pointer);

  /// Makes a finding of each earlier access that conflicts with this one and is not ordered before
  /// it. Then waits for their transfers, so that values are the same with a race as without.
  void touch(const c10::DataPtr& pointer, const Access& access);
  /// The block will not be reused until this stream is done with it.
  void recordStream(const c10::DataPtr& pointer, StreamKey stream);

private:
  struct Block;

  static void release(void* context);
  Block& blockOf(const c10::DataPtr& pointer);

  std::mutex mutex_;
  std::map<const void*, Block*> blocks_;
};

Memory& memory();

} // namespace emulator
