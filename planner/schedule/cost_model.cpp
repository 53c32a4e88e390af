#include "planner/schedule/cost_model.h"

#include <llvm/ADT/DenseMap.h>
#include <llvm/ADT/STLExtras.h>

#include <cmath>

namespace gradplan {
namespace {

/// Interleaved, what came some way into its chain comes that far into all of them together.
Microseconds plannedTime(const Schedule& schedule, Microseconds traced) {
  const std::optional<Chains>& chains = schedule.chains;
  if (!chains || !chains->interleaved || traced < chains->firstAt)
    return traced;
  const auto since = [](Microseconds from, Microseconds to) {
    return static_cast<double>(to - from);
  };
  const double chain = since(chains->firstAt, chains->lastAt) / (chains->count - 1);
  const double share =
      traced < chains->lastAt
          ? std::fmod(since(chains->firstAt, traced), chain) / chain
          : since(chains->lastAt, traced) / since(chains->lastAt, schedule.duration);
  return chains->firstAt +
         std::llround(std::min(share, 1.0) * since(chains->firstAt, schedule.duration));
}

} // namespace

std::vector<Load> denseLoads(const Schedule& schedule) {
  llvm::DenseMap<ParameterId, const Table*> split;
  for (const Table& table : schedule.tables)
    split[table.parameter] = table.split ? &table : nullptr;

  std::vector<Load> loads;
  for (const Completion& completion : schedule.completions) {
    const Table* table = split.lookup(completion.parameter);
    if (completion.sparse || (table && table->denseUses == 0))
      continue;
    loads.push_back({.parameter = completion.parameter,
                     .readyAt = plannedTime(schedule, table ? table->denseAt : completion.at),
                     .after = table ? table->denseAfter : completion.after,
                     .bytes = schedule.parameters[completion.parameter].bytes()});
  }
  llvm::stable_sort(loads, [](const Load& a, const Load& b) {
    return std::tie(a.after, a.readyAt) < std::tie(b.after, b.readyAt);
  });
  // What waits for one of the model's collectives also waits for all that comes before it.
  for (size_t i = 1; i < loads.size(); ++i)
    loads[i].readyAt = std::max(loads[i].readyAt, loads[i - 1].readyAt);
  return loads;
}

Microseconds rowExchangeTime(const Schedule& schedule, const Table& table) {
  const Link link = schedule.link.value_or(Link());
  const Parameter& parameter = schedule.parameters[table.parameter];
  const int64_t rows = std::max<int64_t>(parameter.shape.front(), 1);
  const int64_t touched = std::min(rows, int64_t{table.lookups} * link.ranks);
  const int64_t maskBytes = rows;
  return (2 * link.latency) + link.transferTime(maskBytes + (parameter.bytes() / rows * touched));
}

Microseconds unavoidableTime(const Schedule& schedule) {
  const Link link = schedule.link.value_or(Link());
  const std::vector<Load> loads = denseLoads(schedule);
  Microseconds finish = schedule.duration;
  int64_t laterBytes = 0;
  for (const Load& load : llvm::reverse(loads)) {
    laterBytes += load.bytes;
    finish = std::max(finish, load.readyAt + link.transferTime(laterBytes));
  }
  return finish - schedule.duration;
}

// A ring takes 2(n - 1) steps, in each of which a rank sends one nth of the bytes.
Link scaleToRanks(const Link& link, uint32_t ranks) {
  const double from = std::max(link.ranks, 2U);
  const double to = std::max(ranks, 2U);
  const double steps = (to - 1) / (from - 1);
  const auto scaled = [](int64_t value, double factor, double limit) {
    return static_cast<int64_t>(std::clamp(static_cast<double>(value) * factor, 1.0, limit));
  };
  return {ranks, scaled(link.latency, steps, INT32_MAX),
          scaled(link.bandwidth, to / from / steps, kMaxBandwidth)};
}

Microseconds predictExposedTime(const Schedule& schedule) {
  const Link link = schedule.link.value_or(Link());
  std::vector<Microseconds> readyAt(schedule.parameters.size());
  for (const Load& load : denseLoads(schedule))
    readyAt[load.parameter] = load.readyAt;

  // The last bucket is done no sooner than any bucket's start plus all that is left to send then.
  Microseconds finish = schedule.duration;
  int64_t laterBytes = 0;
  Microseconds laterLatency = 0;
  for (const Bucket& bucket : llvm::reverse(schedule.buckets)) {
    laterBytes += schedule.bytes(bucket);
    laterLatency = std::min(laterLatency + (link.latency * bucket.pieces), kMaxTime);
    Microseconds start = 0;
    for (const ParameterId id : bucket.parameters)
      start = std::max(start, readyAt[id]);
    finish = std::max(finish, start + laterLatency + link.transferTime(laterBytes));
  }

  Microseconds exposed = finish - schedule.duration + laterLatency;
  for (const Table& table : schedule.tables)
    exposed += table.split ? rowExchangeTime(schedule, table) : 0;
  return exposed;
}

} // namespace gradplan
