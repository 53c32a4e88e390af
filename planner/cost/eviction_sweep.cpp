#include "planner/cost/eviction_sweep.h"

#include <limits>

namespace gradplan {

double priceOf(const Eviction& eviction) {
  return eviction.isRerun() ? std::numeric_limits<double>::infinity()
                            : static_cast<double>(eviction.time) /
                                  static_cast<double>(std::max<int64_t>(eviction.bytes, 1));
}

// Without a recording, a segment's forward begins no sooner than those before it have taken their
// recomputes' time.
EvictionSweep::EvictionSweep(const Findings& findings, const MemoryUse& use) {
  Microseconds from = 0;
  for (auto i = static_cast<uint32_t>(findings.segments.size()); i-- > 0;) {
    if (const Segment& segment = findings.segments[i]; segment.depth == 0) {
      holders.push_back({i, segment.recording ? segment.recording->at : from,
                         use.backwardAt + segment.at, evictionsOf(segment)});
      holders.back().allowed = holders.back().evictions.size();
      from = std::min(from + segment.recompute, use.backwardAt);
    }
  }
}

int64_t EvictionSweep::advance(Microseconds time, int64_t room) {
  EvictionQueue queue;
  const auto offer = [&](size_t i) {
    if (holders[i].taken < holders[i].allowed)
      queue.emplace(priceOf(holders[i].evictions[holders[i].taken]), i);
  };
  int64_t held = 0;
  for (size_t i = 0; i < holders.size(); ++i) {
    if (time < holders[i].from || holders[i].until <= time)
      continue;
    offer(i);
    for (const Eviction& kept : llvm::drop_begin(holders[i].evictions, holders[i].taken))
      held = std::min(held + kept.bytes, 8 * kMaxBytes);
  }
  while (held > std::max<int64_t>(room, 0) && !queue.empty()) {
    const size_t i = queue.extract(queue.begin()).value().second;
    held -= holders[i].evictions[holders[i].taken++].bytes;
    offer(i);
  }
  return std::max<int64_t>(held, 0);
}

} // namespace gradplan
