#include "runtime/torch/link_probe.h"

#include <c10/core/impl/VirtualGuardImpl.h>

namespace gradplan {
namespace {

/// The best of these leaves out warm-up, and ranks that arrive late.
constexpr int kSmallTrials = 5;
constexpr int kLargeTrials = 2;
/// A smaller probe is lost in the latency, and a larger one shows nothing new.
constexpr int64_t kSmallestProbe = int64_t{256} << 10;
constexpr int64_t kLargestProbe = int64_t{16} << 20;
constexpr int64_t kMostPieces = 64;

Microseconds bestTime(const Channel& channel, c10::Device device, int64_t bytes,
                      std::optional<int64_t> capBytes, int trials) {
  const at::Tensor probe =
      at::zeros({std::max<int64_t>(bytes / 4, 1)}, at::dtype(at::kFloat).device(device));
  const c10::impl::VirtualGuardImpl backend(device.type());
  Microseconds best = INT64_MAX;
  for (int trial = 0; trial < trials; ++trial) {
    const auto start = std::chrono::steady_clock::now();
    channel.reduceNow(probe, c10d::ReduceOp::SUM, capBytes);
    if (!device.is_cpu())
      backend.synchronizeStream(backend.getStream(device));
    const auto elapsed = std::chrono::steady_clock::now() - start;
    best = std::min(best, std::chrono::ceil<std::chrono::microseconds>(elapsed).count());
  }
  return best;
}

} // namespace

Link measureLink(const Channel& channel, c10::Device device, int64_t gradientBytes,
                 std::optional<int64_t> capBytes) {
  const int64_t pieceBytes = std::min(capBytes.value_or(kLargestProbe), kLargestProbe);
  const int64_t bytes = std::min({gradientBytes, kLargestProbe, kMostPieces * pieceBytes});
  const bool probesBandwidth = bytes >= kSmallestProbe;
  const Microseconds small = bestTime(channel, device, 0, capBytes, kSmallTrials);
  const Microseconds large =
      probesBandwidth ? bestTime(channel, device, bytes, capBytes, kLargeTrials) : 0;

  Link link{.ranks = static_cast<uint32_t>(channel.size()), .latency = 1};
  Microseconds total = 0;
  for (const auto& rank : channel.gatherNumbers({small, large})) {
    link.latency = std::clamp<Microseconds>(rank[0], link.latency, INT32_MAX);
    total = std::max(total, rank[1]);
  }
  if (probesBandwidth) {
    const Microseconds transfer = std::max({total - link.latency, total / 8, Microseconds{1}});
    link.bandwidth = std::clamp<int64_t>(bytes * 1000 / transfer, 1, kMaxBandwidth);
  }
  return link;
}

} // namespace gradplan
