// A device's allocator tells nobody before it allocates. So the meter looks before each operator,
// and asks for as much free room as the hungriest operator so far has taken.

#include "runtime/memory/device_meter.h"

#include "planner/cost/memory_model.h"
#include "runtime/memory/listeners.h"
#include "runtime/memory/peak.h"

#include <ATen/record_function.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <atomic>

namespace gradplan {
namespace {

c10::DeviceAllocator& allocatorOf(c10::Device device) {
  auto* allocator = dynamic_cast<c10::DeviceAllocator*>(c10::GetAllocator(device.type()));
  TORCH_CHECK_VALUE(allocator, "gradplan: a memory budget needs a device that counts its memory, ",
                    "and ", device, " does not");
  return *allocator;
}

/// While one lives, its listener is called before each operator of any thread.
class OperatorWatch {
public:
  explicit OperatorWatch(Meter::Listener listener)
      : listener_(std::make_shared<Meter::Listener>(std::move(listener))) {
    listeners().add(listener_);
    const std::scoped_lock lock(mutex);
    if (watches++ == 0)
      callback = at::addGlobalCallback(
          at::RecordFunctionCallback(onStart).scopes({at::RecordScope::FUNCTION}));
  }

  ~OperatorWatch() {
    const std::scoped_lock lock(mutex);
    if (--watches == 0)
      at::removeCallback(callback);
  }

  OperatorWatch(const OperatorWatch&) = delete;
  OperatorWatch& operator=(const OperatorWatch&) = delete;

private:
  static Listeners<Meter::Listener>& listeners() {
    static auto* const all = new Listeners<Meter::Listener>;
    return *all;
  }

  static std::unique_ptr<at::ObserverContext> onStart(const at::RecordFunction& /*call*/) {
    listeners().notify();
    return nullptr;
  }

  static inline std::mutex mutex;
  static inline int watches = 0;
  static inline at::CallbackHandle callback = 0;
  std::shared_ptr<Meter::Listener> listener_;
};

class DeviceMeter : public Meter {
public:
  DeviceMeter(c10::Device device, Listener listener)
      : allocator_(allocatorOf(device)), device_(device), listener_(std::move(listener)),
        earlierPeak_(peakBytes(device)) {}

  /// What has been allocated since the last look is what one operator took, workspaces included.
  int64_t inUse() const override {
    const auto bytes = allocator_.getDeviceStats(device_.index()).allocated_bytes.front();
    const int64_t before = allocated_.exchange(bytes.allocated);
    if (before != kBetweenSteps)
      largest_ = std::max<int64_t>(largest_, bytes.allocated - before);
    if (!isInStep_)
      allocated_ = kBetweenSteps;
    return bytes.current;
  }

  int64_t peak() const override {
    const std::optional<int64_t> peak = peakBytes(device_);
    return peak == earlierPeak_ ? 0 : peak.value_or(0);
  }

  int64_t headroom() const override {
    const double grown = static_cast<double>(largestBefore_) * growth_;
    return std::max<int64_t>(largest_, std::llround(std::min(grown, double{kMaxBytes})));
  }

  void beginStep() override {
    isInStep_ = true;
    watch_.emplace(listener_);
  }

  void endStep() override {
    watch_.reset();
    isInStep_ = false;
    allocated_ = kBetweenSteps;
    largestBefore_ = largest_.load();
    growth_ = 1;
  }

  void expectGrowth(double factor) override { growth_ = std::max<double>(growth_, factor); }

private:
  static constexpr int64_t kBetweenSteps = -1;

  c10::DeviceAllocator& allocator_;
  c10::Device device_;
  Listener listener_;
  /// From before the budget, as from loading the model. It is the script's to reset.
  std::optional<int64_t> earlierPeak_;
  std::optional<OperatorWatch> watch_;
  std::atomic<bool> isInStep_ = false;
  /// The running total of all allocations, at the last look.
  mutable std::atomic<int64_t> allocated_ = kBetweenSteps;
  /// What one operator has taken at most: up to now, and before this step.
  mutable std::atomic<int64_t> largest_ = 0;
  std::atomic<int64_t> largestBefore_ = 0;
  std::atomic<double> growth_ = 1;
};

} // namespace

std::unique_ptr<Meter> makeDeviceMeter(c10::Device device, Meter::Listener listener) {
  return std::make_unique<DeviceMeter>(device, std::move(listener));
}

int64_t automaticDeviceBudget(c10::Device device) {
  const size_t total = allocatorOf(device).getMemoryInfo(device.index()).second;
  return largestPeak({.memory = static_cast<int64_t>(total)});
}

} // namespace gradplan
