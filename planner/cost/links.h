#pragma once

#include "planner/ir/link.h"

namespace gradplan {

/// Bus bandwidths, in bytes in a millisecond, as measured among A100s and among RTX 4090s.
inline constexpr int64_t kNvlinkBandwidth = 235'000'000;
inline constexpr int64_t kPcieBandwidth = 26'000'000;

/// The GPUs that a job runs on.
struct Cluster {
  /// `nvlink`, `pcie`, `infiniband`, `ethernet`, or what one connection carries each way and the
  /// time of a hop, as in `25GB/s,5us` or `100Gb/s`.
  std::string link;
  uint32_t ranks = 2;
  /// By default, `infiniband` has eight GPUs in a node and a NIC for each. Other networks have one.
  std::optional<uint32_t> gpusPerNode;
  std::optional<uint32_t> nicsPerNode;
  /// Among the GPUs of one node.
  int64_t peerBandwidth = kNvlinkBandwidth;
};

/// What an all-reduce costs there.
llvm::Expected<Link> linkOf(const Cluster& cluster);

/// The same links joining another number of ranks. This is a prediction.
Link scaleToRanks(const Link& link, uint32_t ranks);

/// A link that is assumed and not measured, so that it is the same in every run.
Link usualLink(uint32_t ranks, bool onDevice);

} // namespace gradplan
