#include "planner/cost/devices.h"

#include "planner/cost/links.h"
#include "planner/cost/sizes.h"

#include <llvm/ADT/StringExtras.h>

#include <cmath>

namespace gradplan {
namespace {

/// The maker's figures, for dense products that accumulate in float32.
struct Datasheet {
  llvm::StringRef name;
  int capability;
  /// What the driver reports, which is a little under the nominal size.
  double gibibytes;
  double terabytesPerSecond;
  double halfTflops;
  double tf32Tflops;
  double singleTflops;
  /// The shares of the half-precision figure that large products and fused attention sustain.
  double productShare;
  double attentionShare;
  /// The bus bandwidth of an all-reduce within a node, in bytes in a millisecond.
  int64_t peerBandwidth;
  /// What torch gives cuBLAS by default.
  int64_t workspace = (8 << 20) + (128 << 10);
};

constexpr int64_t kHopperNvlink = 450'000'000;
constexpr int64_t kHopperWorkspace = 32 << 20;

constexpr std::array kDatasheets{
    Datasheet{"a100-80gb", 80, 79.2, 2.04, 312, 156, 19.5, 0.75, 0.5, kNvlinkBandwidth},
    Datasheet{"a100-40gb", 80, 39.4, 1.56, 312, 156, 19.5, 0.75, 0.5, kNvlinkBandwidth},
    Datasheet{"h100", 90, 79.2, 3.35, 989, 495, 67, 0.65, 0.35, kHopperNvlink, kHopperWorkspace},
    Datasheet{"h200", 90, 139.8, 4.8, 989, 495, 67, 0.65, 0.35, kHopperNvlink, kHopperWorkspace},
    Datasheet{"b200", 100, 178.3, 8, 2250, 1100, 75, 0.6, 0.2, 800'000'000, kHopperWorkspace},
    Datasheet{"v100-32gb", 70, 31.7, 0.9, 125, 15.7, 15.7, 0.7, 0.25, 120'000'000},
    Datasheet{"l40s", 89, 44.4, 0.86, 362, 183, 91.6, 0.6, 0.45, kPcieBandwidth},
    Datasheet{"rtx-a6000", 86, 47.5, 0.77, 155, 77, 38.7, 0.75, 0.55, kPcieBandwidth},
    Datasheet{"a10", 86, 22.1, 0.6, 125, 62.5, 31.2, 0.6, 0.45, kPcieBandwidth},
    Datasheet{"l4", 89, 22, 0.3, 121, 60, 30.3, 0.5, 0.4, kPcieBandwidth},
    Datasheet{"t4", 75, 14.7, 0.32, 65, 8.1, 8.1, 0.4, 0.2, kPcieBandwidth},
    Datasheet{"rtx-5090", 120, 31.4, 1.79, 210, 105, 105, 0.9, 0.8, kPcieBandwidth},
    Datasheet{"rtx-4090", 89, 23.6, 1.01, 165, 82.6, 82.6, 0.9, 0.8, kPcieBandwidth},
    Datasheet{"rtx-3090", 86, 23.7, 0.94, 71, 35.6, 35.6, 0.9, 0.8, kPcieBandwidth},
};

constexpr double kBandwidthShare = 0.75;
constexpr double kUnalignedShare = 0.4;
constexpr double kSingleShare = 0.85;
constexpr Microseconds kKernelLaunch = 5;
/// A teraflop a second, in operations in a millisecond.
constexpr double kTflops = 1e9;
constexpr double kMostRate = 1e18;

Device sustained(const Datasheet& sheet) {
  const auto rate = [](double tflops) { return std::llround(tflops * kTflops); };
  return {.name = sheet.name.str(),
          .memory = std::llround(sheet.gibibytes * 0x1p30),
          .bandwidth = std::llround(sheet.terabytesPerSecond * 1e9 * kBandwidthShare),
          .peerBandwidth = sheet.peerBandwidth,
          .rates = {rate(sheet.halfTflops * sheet.productShare),
                    rate(sheet.halfTflops * sheet.productShare * kUnalignedShare),
                    rate(sheet.halfTflops * sheet.attentionShare),
                    rate(sheet.tf32Tflops * sheet.productShare),
                    rate(sheet.singleTflops * std::min(kSingleShare, sheet.productShare + 0.1))},
          .launch = kKernelLaunch};
}

/// A few cores of a laptop. CPUs differ too much for one set of figures to be right.
Device cpu() {
  constexpr int64_t kRate = 200'000'000;
  return {.name = "cpu",
          .isCpu = true,
          .bandwidth = 20'000'000,
          .peerBandwidth = kNvlinkBandwidth,
          .rates = {kRate, kRate, kRate, kRate, kRate},
          .launch = kKernelLaunch};
}

const Datasheet* datasheetOf(llvm::StringRef name) {
  const std::string wanted = name.trim().lower();
  for (const Datasheet& sheet : kDatasheets) {
    // `a100` stands for the first of its sizes, and `4090` for `rtx-4090`.
    const auto [family, variant] = sheet.name.split('-');
    if (wanted == sheet.name || wanted == (family == "rtx" ? variant : family))
      return &sheet;
  }
  return nullptr;
}

/// A GPU that is given by its figures is an A100 in all else.
const Datasheet& datasheetOf(const Device& device) {
  const Datasheet* sheet = datasheetOf(llvm::StringRef(device.name).split(',').first);
  return sheet ? *sheet : kDatasheets.front();
}

std::optional<Device> preset(llvm::StringRef name) {
  if (name.trim().equals_insensitive("cpu"))
    return cpu();
  const Datasheet* sheet = datasheetOf(name);
  return sheet ? std::optional(sustained(*sheet)) : std::nullopt;
}

/// The first rate is for half precision, and moves the others with it. The second is for float32.
void setRate(Device& device, int64_t rate, bool isFirst) {
  const double factor = static_cast<double>(rate) / static_cast<double>(device.rates.front());
  for (int64_t& each : device.rates)
    each = isFirst ? std::llround(std::max(static_cast<double>(each) * factor, 1.0)) : each;
  (isFirst ? device.rates.front() : device.rates.back()) = rate;
}

} // namespace

std::vector<std::string> deviceNames() {
  std::vector<std::string> names(kDatasheets.size());
  llvm::transform(kDatasheets, names.begin(), [](auto& sheet) { return sheet.name.str(); });
  names.emplace_back("cpu");
  return names;
}

llvm::Expected<Device> parseDevice(llvm::StringRef text) {
  llvm::SmallVector<llvm::StringRef> parts;
  text.split(parts, ',');
  const std::optional<Device> named = preset(parts.front());
  Device device = named.value_or(sustained(kDatasheets.front()));
  if (!named)
    device.memory = 0;
  if (!named || parts.size() > 1)
    device.name = text.trim().str();

  int rates = 0;
  for (const llvm::StringRef part : llvm::drop_begin(parts, named ? 1 : 0)) {
    if (const auto size = parseSize(part))
      device.memory = *size;
    else if (const auto bandwidth = parseAmount(part, kRateUnits, kMaxBytes))
      device.bandwidth = *bandwidth;
    else if (const auto rate = parseAmount(part, {{"TFLOPS", kTflops}}, kMostRate);
             rate && rates < 2)
      setRate(device, *rate, /*isFirst=*/rates++ == 0);
    else
      return makeError("'{0}' is not a device; give one of {1}, or figures such as "
                       "80GiB,2TB/s,250TFLOPS",
                       text, llvm::join(deviceNames(), ", "));
  }
  return device;
}

Device deviceWithRate(double flopsPerSecond) {
  constexpr int64_t kFlopsPerByte = 100;
  const int64_t rate = std::llround(std::clamp(flopsPerSecond / 1000, 1e3, kMostRate));
  return {.name = compose("{0:f2}TFLOPS", flopsPerSecond / 1e12),
          .bandwidth = rate / kFlopsPerByte,
          .peerBandwidth = kNvlinkBandwidth,
          .rates = {rate, rate, rate, rate, rate},
          .launch = kKernelLaunch};
}

int64_t blasWorkspace(const Device& device) {
  return device.isCpu ? 0 : datasheetOf(device).workspace;
}

int computeCapability(const Device& device) {
  return device.isCpu ? 0 : datasheetOf(device).capability;
}

Microseconds kernelTime(const Device& device, const Kernel& kernel) {
  const double milliseconds =
      (static_cast<double>(kernel.flops) / static_cast<double>(device.rate(kernel.arithmetic))) +
      (static_cast<double>(kernel.bytes) / static_cast<double>(device.bandwidth));
  return device.launch + std::llround(std::min(1000 * milliseconds, double{kMaxTime}));
}

} // namespace gradplan
