#include "runtime/c10d/link_probe.h"

#include "runtime/device/timestamp.h"

namespace gradplan {
namespace {

/// The best of these leaves out warm-up, and ranks that arrive late.
constexpr int kSmallTrials = 5;
constexpr int kLargeTrials = 2;
/// A smaller probe is lost in the latency, and a larger one shows nothing new.
constexpr int64_t kSmallestProbe = int64_t{256} << 10;
constexpr int64_t kLargestProbe = int64_t{16} << 20;
constexpr int64_t kMostPieces = 64;
constexpr int64_t kMemoryPasses = 4;

Microseconds bestTime(c10::Device device, int trials, llvm::function_ref<void()> action) {
  Microseconds best = INT64_MAX;
  for (int trial = 0; trial < trials; ++trial) {
    const Timestamp start(device);
    action();
    best = std::min(best, Timestamp(device).since(start));
  }
  return std::max<Microseconds>(best, 1);
}

/// One piece of zeros goes again and again, so that a probe takes less memory than a bucket.
Microseconds reduceTime(const Channel& channel, const at::Tensor& piece, int64_t pieces,
                        int trials) {
  return bestTime(piece.device(), trials, [&] {
    std::vector<Work> works(pieces);
    std::ranges::generate(works, [&] { return channel.reduce(piece); });
    for (const Work& work : works)
      channel.wait(work);
  });
}

Microseconds passTime(const at::Tensor& piece) {
  return bestTime(piece.device(), kLargeTrials, [&] {
    for (int64_t pass = 0; pass < kMemoryPasses; ++pass)
      piece.neg_();
  });
}

} // namespace

Link measureLink(const Channel& channel, c10::Device device, int64_t gradientBytes,
                 std::optional<int64_t> capBytes) {
  const int64_t wanted = std::clamp<int64_t>(gradientBytes, 1, kLargestProbe);
  const int64_t pieceBytes = capBytes ? std::clamp<int64_t>(*capBytes / 2, 1, wanted) : wanted;
  const int64_t pieces = std::min(wanted / pieceBytes, kMostPieces);
  const int64_t bytes = pieces * pieceBytes;
  const bool probesBandwidth = bytes >= kSmallestProbe;
  const bool probesMemory = pieceBytes >= kSmallestProbe;
  const at::Tensor piece =
      at::zeros({std::max<int64_t>(pieceBytes / 4, 1)}, at::dtype(at::kFloat).device(device));

  const Words slowest =
      channel.maxOverRanks({reduceTime(channel, piece.narrow(0, 0, 1), 1, kSmallTrials),
                            probesBandwidth ? reduceTime(channel, piece, pieces, kLargeTrials) : 0,
                            bestTime(c10::kCPU, kSmallTrials, [&] { channel.maxOverRanks({0}); }),
                            probesMemory ? passTime(piece) : 0});

  Link link{.ranks = static_cast<uint32_t>(channel.size()),
            .latency = std::min<Microseconds>(slowest[0], INT32_MAX),
            .status = std::min<Microseconds>(slowest[2], INT32_MAX),
            .sync = device.is_cpu() ? 0 : kDeviceSync};
  if (!device.is_cpu())
    link.launch = std::min(link.latency, kCollectiveLaunch);
  if (const Microseconds total = slowest[1]; probesBandwidth) {
    const Microseconds transfer = std::max({total - link.latency, total / 8, Microseconds{1}});
    link.bandwidth = std::clamp<int64_t>(bytes * 1000 / transfer, 1, kMaxBandwidth);
  }
  if (probesMemory) // Each pass reads and writes.
    link.memoryBandwidth = std::clamp<int64_t>(2 * kMemoryPasses * pieceBytes * 1000 / slowest[3],
                                               1, kMaxMemoryBandwidth);
  return link;
}

} // namespace gradplan
