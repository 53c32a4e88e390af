#include "tests/emulator/device.h"

#include "tests/emulator/memory.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>
#include <atomic>

namespace emulator {
namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

/// As on CUDA, the pool's streams are handed out in turn, and so shared. Stream 0 is the default.
constexpr c10::StreamId kPoolSize = 32;

thread_local DeviceIndex currentDevice = 0;
thread_local std::array<c10::StreamId, kDeviceCount> currentStreams{};

DeviceIndex resolve(DeviceIndex index) {
  TORCH_CHECK(index < kDeviceCount, "emu: there is no device ", static_cast<int>(index));
  return index < 0 ? currentDevice : index;
}

/// An event is a `Clock`, or null until it is first recorded.
Clock clockOf(void* event) {
  return event ? *static_cast<Clock*>(event) : Clock();
}

class Guard : public c10::impl::DeviceGuardImplInterface {
public:
  c10::DeviceType type() const override { return kDeviceType; }
  DeviceIndex deviceCount() const noexcept override { return kDeviceCount; }
  Device getDevice() const override { return {kDeviceType, currentDevice}; }
  void setDevice(Device device) const override { currentDevice = resolve(device.index()); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index())
      currentDevice = device.index();
  }
  Device exchangeDevice(Device device) const override {
    return {kDeviceType, std::exchange(currentDevice, resolve(device.index()))};
  }
  void synchronizeDevice(DeviceIndex index) const override {
    timeline().hostWaits("device", timeline().recordDevice(resolve(index)));
  }

  Stream getStream(Device device) const override { return currentStream(device); }
  Stream getDefaultStream(Device device) const override { return streamOn(device, 0); }
  Stream getNewStream(Device device, int /*priority*/) const override {
    return streamOn(device, newStreamId());
  }
  Stream getStreamFromGlobalPool(Device device, bool /*isHighPriority*/) const override {
    static std::atomic<c10::StreamId> turn = 0;
    return streamOn(device, 1 + (turn++ % kPoolSize));
  }
  Stream exchangeStream(Stream stream) const override {
    return streamOn(stream.device(),
                    std::exchange(currentStreams.at(stream.device_index()), stream.id()));
  }
  // NOLINTNEXTLINE(*-override): torch 2.11 has no such function to override.
  void waitStream(const Stream& waiter, const Stream& source) const {
    timeline().streamWaits(keyOf(waiter), timeline().record(keyOf(source)));
  }
  bool queryStream(const Stream& stream) const override {
    return timeline().poll(timeline().record(keyOf(stream)));
  }
  void synchronizeStream(const Stream& stream) const override {
    timeline().hostWaits("stream", timeline().record(keyOf(stream)));
  }
  void recordDataPtrOnStream(const c10::DataPtr& pointer, const Stream& stream) const override {
    memory().recordStream(pointer, keyOf(stream));
  }

  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    if (!*event)
      *event = new Clock;
    *static_cast<Clock*>(*event) = timeline().record(keyOf(stream));
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    delete static_cast<Clock*>(event);
  }
  void block(void* event, const Stream& stream) const override {
    timeline().streamWaits(keyOf(stream), clockOf(event));
  }
  bool queryEvent(void* event) const override { return timeline().poll(clockOf(event)); }
  void synchronizeEvent(void* event) const override {
    timeline().hostWaits("event", clockOf(event));
  }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    TORCH_CHECK(queryEvent(start) && queryEvent(end), "emu: both events must be completed");
    return 1e3 * (clockOf(end).seconds - clockOf(start).seconds);
  }
};

/// The kernels are the CPU's, and so are the generators.
class Hooks : public at::PrivateUse1HooksInterface {
public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return kDeviceCount; }
  DeviceIndex getCurrentDevice() const override { return currentDevice; }
  /// All host memory counts as pinned. DDP asserts that its own is.
  bool isPinnedPtr(const void*) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  const at::Generator& getDefaultGenerator(DeviceIndex) const override {
    return at::detail::getDefaultCPUGenerator();
  }
  at::Generator getNewGenerator(DeviceIndex) const override {
    return at::detail::createCPUGenerator();
  }
};

} // namespace

void registerDevice() {
  // Never destroyed: autograd's threads outlive statics.
  static const auto* const guard = new Guard;
  static auto* const hooks = new Hooks;
  static const c10::impl::DeviceGuardImplRegistrar registrar(kDeviceType, guard);
  at::RegisterPrivateUse1HooksInterface(hooks);
  c10::SetAllocator(kDeviceType, &memory());
}

Stream streamOn(Device device, c10::StreamId id) {
  return Stream(Stream::UNSAFE, {kDeviceType, resolve(device.index())}, id);
}

Stream currentStream(Device device) {
  return streamOn(device, currentStreams.at(resolve(device.index())));
}

c10::StreamId newStreamId() {
  static std::atomic<c10::StreamId> last = kPoolSize;
  return ++last;
}

} // namespace emulator
