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

/// One piece of zeros goes again and again, so that a probe takes less memory than a bucket.
Microseconds bestTime(const Channel& channel, c10::Device device, int64_t pieceBytes,
                      int64_t pieces, int trials) {
  const at::Tensor piece =
      at::zeros({std::max<int64_t>(pieceBytes / 4, 1)}, at::dtype(at::kFloat).device(device));
  const c10::impl::VirtualGuardImpl backend(device.type());
  Microseconds best = INT64_MAX;
  for (int trial = 0; trial < trials; ++trial) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<Work> works(pieces);
    std::ranges::generate(works, [&] { return channel.reduce(piece); });
    for (const Work& work : works)
      work->wait();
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
  const int64_t wanted = std::clamp<int64_t>(gradientBytes, 1, kLargestProbe);
  const int64_t pieceBytes = capBytes ? std::clamp<int64_t>(*capBytes / 2, 1, wanted) : wanted;
  const int64_t pieces = std::min(wanted / pieceBytes, kMostPieces);
  const int64_t bytes = pieces * pieceBytes;
  const bool probesBandwidth = bytes >= kSmallestProbe;
  const Microseconds small = bestTime(channel, device, 0, 1, kSmallTrials);
  const Microseconds large =
      probesBandwidth ? bestTime(channel, device, pieceBytes, pieces, kLargeTrials) : 0;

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
