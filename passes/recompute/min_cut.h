#pragma once

#include <cstdint>
#include <vector>

namespace gradplan {

/// A flow network, solved by Dinic's algorithm.
class FlowNetwork {
public:
  /// Capacities are products of bytes and times.
  using Capacity = __int128;
  static constexpr Capacity kUnlimited = Capacity{1} << 120;

  explicit FlowNetwork(uint32_t nodes) : edgesFrom_(nodes) {}

  void connect(uint32_t from, uint32_t to, Capacity capacity);

  /// Whether each node is on the source's side of the minimum cut that has the fewest there.
  std::vector<bool> minimumCut(uint32_t source, uint32_t sink);

private:
  struct Edge {
    uint32_t to;
    Capacity spare;
  };

  std::vector<int> distancesFrom(uint32_t source) const;
  void saturateShortestPaths(uint32_t source, uint32_t sink, const std::vector<int>& distances);

  /// Each stands beside its reverse.
  std::vector<Edge> edges_;
  std::vector<std::vector<uint32_t>> edgesFrom_;
};

} // namespace gradplan
