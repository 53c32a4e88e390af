#include "passes/recompute/min_cut.h"

#include <algorithm>

namespace gradplan {

void FlowNetwork::connect(uint32_t from, uint32_t to, Capacity capacity) {
  edgesFrom_[from].push_back(edges_.size());
  edges_.push_back({to, capacity});
  edgesFrom_[to].push_back(edges_.size());
  edges_.push_back({from, 0});
}

std::vector<bool> FlowNetwork::minimumCut(uint32_t source, uint32_t sink) {
  std::vector<int> distances = distancesFrom(source);
  for (; distances[sink] >= 0; distances = distancesFrom(source))
    saturateShortestPaths(source, sink, distances);
  std::vector<bool> isReached(distances.size());
  for (size_t node = 0; node < distances.size(); ++node)
    isReached[node] = distances[node] >= 0;
  return isReached;
}

std::vector<int> FlowNetwork::distancesFrom(uint32_t source) const {
  std::vector<int> distances(edgesFrom_.size(), -1);
  distances[source] = 0;
  std::vector queue{source};
  for (size_t next = 0; next < queue.size(); ++next) {
    for (const uint32_t id : edgesFrom_[queue[next]]) {
      if (const auto [to, spare] = edges_[id]; spare > 0 && distances[to] < 0) {
        distances[to] = distances[queue[next]] + 1;
        queue.push_back(to);
      }
    }
  }
  return distances;
}

void FlowNetwork::saturateShortestPaths(uint32_t source, uint32_t sink,
                                        const std::vector<int>& distances) {
  std::vector<size_t> tried(edgesFrom_.size());
  std::vector<uint32_t> path;
  while (true) {
    const uint32_t node = path.empty() ? source : edges_[path.back()].to;
    if (node == sink) {
      Capacity flow = kUnlimited;
      for (const uint32_t id : path)
        flow = std::min(flow, edges_[id].spare);
      for (const uint32_t id : path) {
        edges_[id].spare -= flow;
        edges_[id ^ 1U].spare += flow;
      }
      path.clear();
    } else if (tried[node] < edgesFrom_[node].size()) {
      const uint32_t id = edgesFrom_[node][tried[node]];
      if (edges_[id].spare > 0 && distances[edges_[id].to] == distances[node] + 1)
        path.push_back(id);
      else
        tried[node] += 1;
    } else if (path.empty()) {
      return;
    } else {
      tried[edges_[path.back() ^ 1U].to] += 1;
      path.pop_back();
    }
  }
}

} // namespace gradplan
