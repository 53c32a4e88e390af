#include "planner/cost/links.h"

#include "planner/cost/cost_model.h"
#include "planner/ir/error.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/ADT/StringSwitch.h>

#include <cmath>

namespace gradplan {
namespace {

// Plans that are made ahead of time are for GPUs. These are assumed of them and of their hosts.
constexpr Microseconds kStatusHop = 100;
constexpr int64_t kDeviceMemoryBandwidth = 1'500'000'000;

using Unit = std::pair<llvm::StringRef, double>;

std::optional<int64_t> parseAmount(llvm::StringRef text, llvm::ArrayRef<Unit> units, double most) {
  for (const auto& [unit, factor] : units) {
    double value = 0;
    if (llvm::StringRef number = text.trim(); number.consume_back(unit) &&
                                              llvm::to_float(number.trim(), value) && value > 0 &&
                                              value * factor <= most)
      return std::llround(std::ceil(value * factor));
  }
  return std::nullopt;
}

} // namespace

llvm::Expected<Link> parseLink(llvm::StringRef text) {
  const auto [rate, hop] = llvm::StringSwitch<llvm::StringRef>(text)
                               .CaseLower("nvlink", "250GB/s,3us")
                               .CaseLower("infiniband", "200Gb/s,5us")
                               .CaseLower("ethernet", "25Gb/s,25us")
                               .Default(text)
                               .split(',');
  const auto bytesPerMillisecond = parseAmount(
      rate, {{"GB/s", 1e6}, {"MB/s", 1e3}, {"Gb/s", 1e6 / 8}, {"Mb/s", 1e3 / 8}}, kMaxBandwidth);
  // An all-reduce between two ranks takes two hops.
  const auto latency = parseAmount(hop.empty() ? "25us" : hop, {{"us", 2}, {"ms", 2e3}}, INT32_MAX);
  if (!bytesPerMillisecond || !latency)
    return makeError("'{0}' is not a link; give nvlink, infiniband, ethernet, or a rate of up to "
                     "2000GB/s and a latency, such as 25GB/s,5us or 100Gb/s",
                     text);
  return Link{.ranks = 2,
              .latency = *latency,
              .bandwidth = *bytesPerMillisecond,
              .status = kStatusHop,
              .sync = kDeviceSync,
              .memoryBandwidth = kDeviceMemoryBandwidth};
}

Link usualLink(uint32_t ranks, bool onDevice) {
  return scaleToRanks(onDevice ? llvm::cantFail(parseLink("infiniband")) : Link(), ranks);
}

} // namespace gradplan
