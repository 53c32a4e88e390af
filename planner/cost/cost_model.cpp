#include "planner/cost/cost_model.h"

#include "planner/cost/memory_model.h"

#include <llvm/ADT/STLExtras.h>

#include <cmath>
#include <map>

namespace gradplan {
namespace {

/// The passes over a table that splitting it adds. An untied one is read once to find its rows,
/// which takes less than the packing and copying back that it is spared.
Microseconds extraPassTime(const Link& link, const Parameter& parameter, uint32_t denseUses) {
  if (link.memoryBandwidth == 0 || denseUses == 0)
    return 0;
  // Each dense part is read and written to a copy. At the end, the gradient and the copy are read,
  // and a mask of a byte for each element is written and read.
  const double bytes = (2 * (denseUses + 1.0) * static_cast<double>(parameter.bytes())) +
                       (2 * static_cast<double>(parameter.elements()));
  return std::llround(
      std::min(1000 * bytes / static_cast<double>(link.memoryBandwidth), double{kMaxTime}));
}

std::vector<Transfer> predictTransfers(const Findings& findings, const Program& program) {
  const Link link = findings.link.value_or(Link());
  std::vector<Microseconds> readyAt(findings.parameters.size());
  for (const Completion& load : denseLoads(findings, program))
    readyAt[load.parameter] = load.at;

  // Bytes add up while the link stays busy, so that time is rounded once.
  std::vector<Transfer> transfers;
  Microseconds busyUntil = 0;
  Microseconds fixed = 0;
  int64_t bytes = 0;
  for (const Bucket& bucket : program.buckets) {
    Transfer transfer{.bytes = bucket.bytes(findings.parameters)};
    for (const ParameterId id : bucket.parameters())
      transfer.readyAt = std::max(transfer.readyAt, readyAt[id]);
    if (transfer.readyAt >= busyUntil)
      std::tie(fixed, bytes) = std::pair(transfer.readyAt, 0);
    transfer.start = std::max(transfer.readyAt, busyUntil);
    fixed = std::min(fixed + (link.latency * bucket.pieces), 2 * kMaxTime);
    bytes += transfer.bytes;
    transfer.end = busyUntil = fixed + link.transferTime(bytes);
    transfers.push_back(transfer);
  }
  return transfers;
}

Transfer predictLate(const Findings& findings, const Program& program, Microseconds start) {
  const Link link = findings.link.value_or(Link());
  const ParameterIds ids = program.withoutRoom();
  const int64_t bytes = bytesOfAll(findings.parameters, ids);
  const int64_t count =
      std::ssize(packWithin(findings.parameters, ids, smallBufferBytes(trainedBytes(findings))));
  return {start, start, start + (count * link.latency) + link.transferTime(bytes), bytes};
}

// Among n ranks an all-reduce sends each byte 2(n - 1) / n times, and a broadcast sends it once.
Transfer predictBroadcasts(const Findings& findings, const Program& program, Microseconds start) {
  const Link link = findings.link.value_or(Link());
  Transfer transfer{start, start, start};
  for (const Broadcast& broadcast : program.sharding.value_or(Sharding()).broadcasts) {
    transfer.bytes += bytesOfAll(findings.parameters, broadcast.parameters);
    transfer.end += link.latency;
  }
  const Microseconds half = link.transferTime(transfer.bytes) / 2;
  transfer.end += half + (half / (std::max(link.ranks, 2U) - 1));
  return transfer;
}

} // namespace

std::vector<Completion> denseLoads(const Findings& findings, const Program& program) {
  std::vector<Completion> loads = awaitedCompletions(findings, program);
  std::erase_if(loads, [&](const Completion& load) {
    return load.sparse || (load.contributions == 0 && program.splits(load.parameter));
  });
  std::ranges::stable_sort(loads, {}, [](auto& load) { return std::pair(load.after, load.at); });
  // What waits for one of the model's collectives also waits for all that comes before it.
  for (size_t i = 1; i < loads.size(); ++i)
    loads[i].at = std::max(loads[i].at, loads[i - 1].at);
  return loads;
}

Microseconds rowExchangeTime(const Findings& findings, const Table& table) {
  const Link link = findings.link.value_or(Link());
  const Parameter& parameter = findings.parameters[table.parameter];
  const int64_t rows = std::max<int64_t>(parameter.shape.front(), 1);
  const int64_t touched = std::min(rows, int64_t{table.lookups} * link.ranks);
  const int64_t maskBytes = rows;
  return (2 * link.latency) + link.transferTime(maskBytes + (parameter.bytes() / rows * touched)) +
         link.sync + extraPassTime(link, parameter, table.denseUses);
}

Microseconds unavoidableTime(const Findings& findings, const Program& program,
                             int64_t slowerPercent) {
  const Link link = findings.link.value_or(Link());
  const std::vector<Completion> loads = denseLoads(findings, program);
  Microseconds exposed = link.status;
  int64_t laterBytes = 0;
  for (const Completion& load : llvm::reverse(loads)) {
    laterBytes += findings.parameters[load.parameter].bytes();
    const Microseconds window = (findings.duration - load.at) * (100 + slowerPercent) / 100;
    exposed = std::max(exposed, link.transferTime(laterBytes) - window);
  }
  return exposed;
}

Microseconds predictSlowdown(const Findings& findings, const Program& program) {
  const Link link = findings.link.value_or(Link());
  Microseconds launches = 0;
  for (const Bucket& bucket : program.buckets)
    launches = std::min(launches + (link.launchTime() * bucket.pieces), kMaxTime);
  return launches;
}

StepPrediction predictStep(const Findings& findings, const Program& program) {
  StepPrediction step{.buckets = predictTransfers(findings, program)};
  Microseconds end = std::max(step.buckets.empty() ? 0 : step.buckets.back().end,
                              findings.duration + findings.link.value_or(Link()).status);
  for (const RowExchange& rows : program.rowExchanges) {
    const Table& table = *std::ranges::find(findings.tables, rows.table, &Table::parameter);
    step.rowExchanges.push_back({.start = end, .end = end + rowExchangeTime(findings, table)});
    end = step.rowExchanges.back().end;
  }
  step.late = predictLate(findings, program, end);
  step.broadcasts = predictBroadcasts(findings, program, step.late.end);
  step.exposed = step.broadcasts.end - findings.duration + predictSlowdown(findings, program);
  step.duration =
      findings.forwardDuration + findings.duration - sparedTime(findings, program) + step.exposed;
  return step;
}

Prediction predict(const Schedule& schedule) {
  Findings withoutStatus = schedule.findings;
  if (withoutStatus.link)
    withoutStatus.link->status = 0;
  Prediction prediction{predictStep(schedule.findings, schedule.program),
                        predictStep(withoutStatus, ddpBuckets(schedule.findings))};
  if (const std::optional<MemoryUse>& use = schedule.findings.memory)
    prediction.job = predictJob(schedule, *use, prediction.planned);
  return prediction;
}

// DDP closes a bucket once it has reached the cap, and keeps its first one small.
Program ddpBuckets(const Findings& findings) {
  constexpr int64_t kFirstBucketBytes = int64_t{1} << 20;
  Program program;
  struct Lane {
    Bucket open;
    int64_t room = kFirstBucketBytes;
  };
  std::map<std::pair<uint32_t, DType>, Lane> lanes;
  for (const Completion& load : denseLoads(findings, program)) {
    Lane& lane = lanes[findings.parameters[load.parameter].lane()];
    lane.open.operands.push_back({load.parameter});
    lane.room -= findings.parameters[load.parameter].bytes();
    if (lane.room <= 0)
      program.buckets.push_back(std::exchange(lane, {.room = kDdpBucketBytes}).open);
  }
  for (const auto& [key, lane] : lanes) {
    if (!lane.open.operands.empty())
      program.buckets.push_back(lane.open);
  }
  return program;
}

} // namespace gradplan
