#include "planner/cost/cost_model.h"
#include "planner/report/diagnostics.h"
#include "planner/report/explain.h"
#include "planner/report/json.h"
#include "planner/report/names.h"
#include "planner/report/words.h"

namespace gradplan {
namespace {

template <typename Entries, typename Convert = std::identity>
Json each(const Entries& entries, Convert convert = {}) {
  std::vector<Json> items;
  items.reserve(entries.size());
  for (const auto& entry : entries)
    items.emplace_back(convert(entry));
  return Json::array(items);
}

class JsonReport {
public:
  explicit JsonReport(const Schedule& schedule) : schedule_(schedule) {}

  Json run() const {
    const auto convert = [this](const auto& entry) { return from(entry); };
    const Link link = schedule_.link.value_or(Link());
    return Json::object({
        {"assumptions", each(schedule_.assumptions)},
        {"link", Json::object({{"ranks", link.ranks},
                               {"latency_us", link.latency},
                               {"bytes_per_second", link.bandwidth * 1000},
                               {"status_us", link.status},
                               {"sync_us", link.sync},
                               {"memory_bytes_per_second", link.memoryBandwidth * 1000}})},
        {"forward_us", schedule_.forwardDuration},
        {"backward_us", schedule_.duration},
        {"interleaved", schedule_.chains && schedule_.chains->interleaved},
        {"predicted", Json::object({{"gradplan", prediction(schedule_)},
                                    {"ddp", prediction(withDdpBuckets(schedule_))}})},
        {"diagnostics", each(diagnose(schedule_), convert)},
        {"stock_ddp", each(schedule_.verdicts, convert)},
        {"segments", each(schedule_.segments, convert)},
        {"shared", each(schedule_.shared, convert)},
        {"tables", each(schedule_.tables, convert)},
        {"buckets", buckets()},
    });
  }

private:
  Json name(ParameterId id) const { return schedule_.parameters[id].name; }

  Json names(llvm::ArrayRef<ParameterId> ids) const {
    return each(ids, [this](ParameterId id) { return name(id); });
  }

  static Json prediction(const Schedule& schedule) {
    const Microseconds exposed = predictExposedTime(schedule);
    return Json::object({{"step_us", schedule.forwardDuration + schedule.duration + exposed},
                         {"exposed_us", exposed},
                         {"buckets", static_cast<int64_t>(schedule.buckets.size())}});
  }

  Json from(const Diagnostic& diagnostic) const {
    return Json::object({{"kind", spell(diagnostic.cause)},
                         {"cause", adviceOn(diagnostic.cause).cause},
                         {"fix", adviceOn(diagnostic.cause).fix},
                         {"parameters", names(diagnostic.parameters)}});
  }

  Json from(const DdpVerdict& verdict) const {
    return Json::object({{"setting", spell(verdict.setting)},
                         {"outcome", outcomeOf(verdict.fault)},
                         {"kind", spell(verdict.fault)},
                         {"cause", adviceOn(verdict.fault).cause},
                         {"fix", adviceOn(verdict.fault).fix},
                         {"parameter", verdict.parameter ? name(*verdict.parameter) : nullptr}});
  }

  Json from(const Segment& segment) const {
    return Json::object({{"kind", spell(segment.kind)},
                         {"node", segment.node},
                         {"module", commonModule(schedule_, segment.parameters)},
                         {"forward", segment.forward ? Json(*segment.forward) : nullptr},
                         {"depth", segment.depth},
                         {"at_us", segment.at},
                         {"recompute_us", segment.recompute},
                         {"saved_bytes", segment.savedBytes},
                         {"parameters", names(segment.parameters)}});
  }

  Json from(const Sharing& sharing) const {
    const Parameter& parameter = schedule_.parameters[sharing.parameter];
    return Json::object({{"parameter", name(sharing.parameter)},
                         {"aliases", each(parameter.aliases)},
                         {"source", parameter.source},
                         {"uses", sharing.uses},
                         {"forwards", sharing.forwards},
                         {"tied", sharing.tied},
                         {"reused", sharing.reused},
                         {"outside", sharing.outside}});
  }

  Json from(const Table& table) const {
    return Json::object(
        {{"parameter", name(table.parameter)}, {"split", table.split}, {"lookups", table.lookups}});
  }

  Json buckets() const {
    std::vector<Json> items;
    const std::vector<Transfer> transfers = predictTransfers(schedule_);
    for (const auto [bucket, transfer] : llvm::zip(schedule_.buckets, transfers))
      items.push_back(Json::object({{"reason", spell(bucket.reason)},
                                    {"why", describe(bucket.reason)},
                                    {"bytes", transfer.bytes},
                                    {"pieces", bucket.pieces},
                                    {"ready_us", transfer.readyAt},
                                    {"start_us", transfer.start},
                                    {"end_us", transfer.end},
                                    {"parameters", names(bucket.parameters)}}));
    return Json::array(items);
  }

  const Schedule& schedule_;
};

} // namespace

std::string explainAsJson(const Schedule& schedule) {
  return JsonReport(schedule).run().text() + '\n';
}

} // namespace gradplan
