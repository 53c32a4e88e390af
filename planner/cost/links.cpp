#include "planner/cost/links.h"

#include "planner/cost/sizes.h"

#include <llvm/ADT/StringSwitch.h>

#include <bit>

namespace gradplan {
namespace {

// Plans that are made ahead of time are for GPUs. These are assumed of them and of their hosts.
constexpr Microseconds kStatusHop = 100;
constexpr Microseconds kNodeHop = 5;
constexpr int64_t kDeviceMemoryBandwidth = 1'500'000'000;
constexpr uint32_t kGpusInLargeNode = 8;

/// Recursive doubling among a power of two. Each other rank sends to one of those, and hears back.
int statusHops(uint32_t ranks) {
  return ranks < 2 ? 0
                   : std::countr_zero(std::bit_floor(ranks)) + (std::has_single_bit(ranks) ? 0 : 2);
}

int treeDepth(uint32_t ranks) {
  return std::bit_width(std::max(ranks, 2U) - 1);
}

/// An all-reduce between two ranks takes two hops.
Link pairOfGpus(int64_t bandwidth, Microseconds hop) {
  return {.ranks = 2,
          .latency = kCollectiveLaunch + (2 * hop),
          .bandwidth = std::min(bandwidth, kMaxBandwidth),
          .status = kStatusHop,
          .sync = kDeviceSync,
          .memoryBandwidth = kDeviceMemoryBandwidth,
          .launch = kCollectiveLaunch};
}

llvm::Expected<Link> pairInOneNode(const Cluster& cluster, bool isNvlink) {
  if (cluster.nicsPerNode || cluster.gpusPerNode.value_or(cluster.ranks) < cluster.ranks)
    return makeError("{0} joins only the GPUs of one node; for several nodes, give their network "
                     "as the link",
                     cluster.link);
  const bool deviceHasNvlink = cluster.peerBandwidth > kPcieBandwidth;
  const int64_t nvlink = deviceHasNvlink ? cluster.peerBandwidth : kNvlinkBandwidth;
  return pairOfGpus(isNvlink ? nvlink : kPcieBandwidth, kNodeHop);
}

llvm::Expected<Link> pairOnNetwork(const Cluster& cluster) {
  const auto [rate, hopText] = llvm::StringSwitch<llvm::StringRef>(cluster.link)
                                   .CaseLower("infiniband", "47GB/s,5us")
                                   .CaseLower("ethernet", "25Gb/s,25us")
                                   .Default(cluster.link)
                                   .split(',');
  const auto eachNic = parseAmount(rate, kRateUnits, kMaxBandwidth);
  const auto hop =
      parseAmount(hopText.empty() ? "25us" : hopText, {{"us", 1}, {"ms", 1e3}}, INT32_MAX / 4.0);
  if (!eachNic || !hop)
    return makeError(
        "'{0}' is not a link; give nvlink, pcie, infiniband, ethernet, or a rate of up "
        "to 2000GB/s and a latency, such as 25GB/s,5us or 100Gb/s",
        cluster.link);

  const bool isInfiniband = llvm::StringRef(cluster.link).equals_insensitive("infiniband");
  const uint32_t gpus = cluster.gpusPerNode.value_or(isInfiniband ? kGpusInLargeNode : 1);
  if (cluster.ranks <= gpus)
    return pairOfGpus(cluster.peerBandwidth, kNodeHop);
  const int64_t outside = *eachNic * cluster.nicsPerNode.value_or(isInfiniband ? gpus : 1);
  return pairOfGpus(gpus > 1 ? std::min(outside, cluster.peerBandwidth) : outside, *hop);
}

} // namespace

llvm::Expected<Link> linkOf(const Cluster& cluster) {
  const std::string name = llvm::StringRef(cluster.link).lower();
  auto pair = name == "nvlink" || name == "pcie" ? pairInOneNode(cluster, name == "nvlink")
                                                 : pairOnNetwork(cluster);
  if (!pair)
    return pair;
  return scaleToRanks(*pair, cluster.ranks);
}

// Each rank sends 2(n - 1) / n of the bytes. Gloo's ring does so in 2(n - 1) hops, one after the
// other. NCCL sends small messages up a tree and down again.
Link scaleToRanks(const Link& link, uint32_t ranks) {
  const double from = std::max(link.ranks, 2U);
  const double to = std::max(ranks, 2U);
  const double ringHops = (to - 1) / (from - 1);
  const double treeHops = static_cast<double>(treeDepth(ranks)) / treeDepth(link.ranks);
  const auto scaled = [](int64_t value, double factor, double limit) {
    return static_cast<int64_t>(std::clamp(static_cast<double>(value) * factor, 1.0, limit));
  };
  const Microseconds launch = link.launch.value_or(0);
  Link result = link;
  result.ranks = ranks;
  result.latency =
      launch + scaled(link.latency - launch, link.launch ? treeHops : ringHops, INT32_MAX - launch);
  result.bandwidth = scaled(link.bandwidth, to / from / ringHops, kMaxBandwidth);
  result.status =
      std::min(link.status * statusHops(ranks) / std::max(statusHops(link.ranks), 1), kMaxTime);
  if (ranks == 1) { // Nothing travels.
    result.latency = link.launch.value_or(result.latency);
    result.bandwidth = kMaxBandwidth;
  }
  return result;
}

// One slow NIC for each GPU, since a plan for a link that is too fast hides too little.
Link usualLink(uint32_t ranks, bool onDevice) {
  return onDevice ? llvm::cantFail(linkOf({"200Gb/s,5us", ranks})) : scaleToRanks(Link(), ranks);
}

} // namespace gradplan
