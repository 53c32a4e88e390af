#include "runtime/torch/link_probe.h"

#include "planner/trace/clock.h"
#include "runtime/torch/shared_core.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <ctime>

namespace gradplan {
namespace {

/// The best of these leaves out warm-up, and ranks that arrive late.
constexpr int kSmallTrials = 5;
constexpr int kLargeTrials = 2;
/// A smaller probe is lost in the latency, and a larger one shows nothing new.
constexpr int64_t kSmallestProbe = int64_t{256} << 10;
constexpr int64_t kLargestProbe = int64_t{16} << 20;
constexpr int64_t kMostPieces = 64;

/// One piece of zeros goes again and again, so that a probe takes less memory than a bucket.
Microseconds bestTime(const Channel& channel, c10::Device device, int64_t pieceBytes,
                      int64_t pieces, int trials) {
  const at::Tensor piece =
      at::zeros({std::max<int64_t>(pieceBytes / 4, 1)}, at::dtype(at::kFloat).device(device));
  const c10::impl::VirtualGuardImpl backend(device.type());
  Microseconds best = INT64_MAX;
  for (int trial = 0; trial < trials; ++trial) {
    const Microseconds start = wallClock();
    std::vector<Work> works(pieces);
    std::ranges::generate(works, [&] { return channel.reduce(piece); });
    for (const Work& work : works)
      await(work);
    if (!device.is_cpu())
      backend.synchronizeStream(backend.getStream(device));
    best = std::min(best, wallClock() - start);
  }
  return best;
}

/// Of all the process's threads.
Microseconds cpuClock() {
  return std::clock() * 1'000'000 / CLOCKS_PER_SEC;
}

} // namespace

Link measureLink(const Channel& channel, c10::Device device, int64_t gradientBytes,
                 std::optional<int64_t> capBytes) {
  const int64_t wanted = std::clamp<int64_t>(gradientBytes, 1, kLargestProbe);
  const int64_t pieceBytes = capBytes ? std::clamp<int64_t>(*capBytes / 2, 1, wanted) : wanted;
  const int64_t pieces = std::min(wanted / pieceBytes, kMostPieces);
  const int64_t bytes = pieces * pieceBytes;
  const bool probesBandwidth = bytes >= kSmallestProbe;
  const Microseconds small = bestTime(channel, device, 0, 1, kSmallTrials);
  const Microseconds cpuBefore = cpuClock();
  const Microseconds large =
      probesBandwidth ? bestTime(channel, device, pieceBytes, pieces, kLargeTrials) : 0;
  const Microseconds cpu = hasNoCoreToSpare(device) ? (cpuClock() - cpuBefore) / kLargeTrials : 0;

  Link link{.ranks = static_cast<uint32_t>(channel.size()), .latency = 1};
  Microseconds total = 0;
  Microseconds mostCpu = 0;
  for (const auto& rank : channel.gatherNumbers({small, large, cpu})) {
    link.latency = std::clamp<Microseconds>(rank[0], link.latency, INT32_MAX);
    total = std::max(total, rank[1]);
    mostCpu = std::max(mostCpu, rank[2]);
  }
  if (probesBandwidth) {
    const Microseconds transfer = std::max({total - link.latency, total / 8, Microseconds{1}});
    link.bandwidth = std::clamp<int64_t>(bytes * 1000 / transfer, 1, kMaxBandwidth);
    link.cpuPercent = std::min<int64_t>(100 * mostCpu / transfer, 100);
  }
  return link;
}

} // namespace gradplan
