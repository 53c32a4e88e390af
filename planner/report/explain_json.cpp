#include "planner/report/diagnostics.h"
#include "planner/report/explain.h"
#include "planner/report/job/budget_words.h"
#include "planner/report/job/job_words.h"
#include "planner/report/json.h"
#include "planner/report/names.h"
#include "planner/report/words.h"

namespace gradplan {
namespace {

Json unlessZero(auto number) {
  return number > 0 ? Json(number) : nullptr;
}

Json perSecond(int64_t perMillisecond) {
  return std::min(perMillisecond, INT64_MAX / 1000) * 1000;
}

Json deviceAsJson(const Device& device) {
  Json rates;
  for (const auto [word, rate] : llvm::zip(kSpelling<Arithmetic>, device.rates))
    rates[word] = perSecond(rate);
  return Json::object({{"name", device.name},
                       {"memory_bytes", unlessZero(device.memory)},
                       {"bytes_per_second", perSecond(device.bandwidth)},
                       {"flops_per_second", rates}});
}

Json memoryAsJson(const Device& device, const JobPrediction& predicted) {
  const auto& [site, at, parts] = predicted.peak;
  return Json::object({{"fits", orNull(predicted.fits)},
                       {"peak_bytes", parts.total()},
                       {"weights_bytes", parts.weights},
                       {"gradients_bytes", parts.gradients},
                       {"buckets_bytes", parts.buckets},
                       {"optimizer_bytes", parts.optimizer},
                       {"activations_bytes", parts.activations},
                       {"temporaries_bytes", parts.temporaries},
                       {"margin_bytes", predicted.margin},
                       {"device_bytes", unlessZero(device.memory)},
                       {"stage", spell(site.stage)},
                       {"operator", site.name},
                       {"module", site.module},
                       {"at_us", at}});
}

Json speedAsJson(const JobPrediction& predicted) {
  return Json::object({{"step_us", predicted.duration},
                       {"tokens_per_second", unlessZero(predicted.tokensPerSecond)},
                       {"samples_per_second", unlessZero(predicted.samplesPerSecond)}});
}

Json settingsAsJson(llvm::ArrayRef<Setting> settings) {
  return each(settings, [](const Setting& setting) {
    return Json::object(
        {{"name", setting.name}, {"value", setting.value}, {"default", setting.isDefault}});
  });
}

Json remediesAsJson(const MemoryUse& use, const JobPrediction& predicted) {
  const Trainer trainer = use.job.training.trainer;
  return each(use.remedies, [&](const Remedy& remedy) {
    return Json::object({{"kind", spell(remedy.changes.back().kind)},
                         {"text", describe(remedy)},
                         {"options", optionsFor(remedy.changes)},
                         {"trainer_arguments", trainerArguments(remedy.changes, trainer)},
                         {"peak_bytes", remedy.peak},
                         {"time_percent", remedy.timePercent},
                         {"bytes", std::abs(predicted.peak.parts.total() - remedy.peak)},
                         {"count", unlessZero(remedy.changes.back().count)}});
  });
}

class JsonReport {
public:
  JsonReport(const Schedule& schedule, const Prediction& prediction)
      : findings_(schedule.findings), program_(schedule.program), prediction_(prediction) {}

  Json run() const {
    const auto convert = [this](const auto& entry) { return this->from(entry); };
    const Link link = findings_.link.value_or(Link());
    const std::optional<MemoryUse>& use = findings_.memory;
    const std::optional<JobPrediction>& job = prediction_.job;
    return Json::object({
        {"job", settingsAsJson(use ? use->job.settings : std::vector<Setting>())},
        {"memory", use && job ? memoryAsJson(use->job.device, *job) : nullptr},
        {"speed", job ? speedAsJson(*job) : nullptr},
        {"budget", program_.budget ? from(*program_.budget) : nullptr},
        {"savings", each(namedSavings(findings_, program_), convert)},
        {"advice", use && job ? remediesAsJson(*use, *job) : Json::array()},
        {"device", use ? deviceAsJson(use->job.device) : nullptr},
        {"assumptions", findings_.assumptions},
        {"link", Json::object({{"ranks", link.ranks},
                               {"latency_us", link.latency},
                               {"launch_us", link.launchTime()},
                               {"bytes_per_second", link.bandwidth * 1000},
                               {"status_us", link.status},
                               {"sync_us", link.sync},
                               {"memory_bytes_per_second", link.memoryBandwidth * 1000}})},
        {"forward_us", findings_.forwardDuration},
        {"backward_us", findings_.duration},
        {"predicted", Json::object({{"gradplan", from(prediction_.planned)},
                                    {"ddp", from(prediction_.withDdpBuckets)}})},
        {"diagnostics", each(diagnose(findings_), convert)},
        {"stock_ddp", each(findings_.verdicts, convert)},
        {"segments", each(findings_.segments, convert)},
        {"shared", each(findings_.shared, convert)},
        {"tables", each(findings_.tables, convert)},
        {"buckets", buckets()},
        {"broadcasts", each(program_.sharding.value_or(Sharding()).broadcasts, convert)},
    });
  }

private:
  Json name(ParameterId id) const { return findings_.parameters[id].name; }

  Json names(llvm::ArrayRef<ParameterId> ids) const {
    return each(ids, [this](ParameterId id) { return name(id); });
  }

  static Json from(const StepPrediction& step) {
    return Json::object({{"step_us", step.duration},
                         {"exposed_us", step.exposed},
                         {"buckets", step.buckets.size()}});
  }

  Json from(const BudgetPlan& plan) const {
    const auto fromChoice = [&](const CheckpointChoice& choice) {
      const NamedChoice named = nameChoice(findings_, choice);
      return Json::object({{"segment", choice.segment},
                           {"module", named.name},
                           {"kept_tensors", named.kept},
                           {"keeps_activations", keepsActivations(choice.reason)},
                           {"reason", spell(choice.reason)},
                           {"why", describe(named)}});
    };
    return Json::object({{"bytes", plan.bytes},
                         {"least_bytes", plan.least},
                         {"met", plan.least <= plan.bytes},
                         {"choices", each(plan.choices, fromChoice)}});
  }

  Json from(const NamedSaving& saving) const {
    return Json::object({{"kind", spell(saving.kind)},
                         {"reason", saving.reason},
                         {"why", saving.why},
                         {"parameters", names(saving.parameters)}});
  }

  Json from(const Broadcast& broadcast) const {
    return Json::object({{"owner", broadcast.owner},
                         {"bytes", bytesOfAll(findings_.parameters, broadcast.parameters)},
                         {"parameters", names(broadcast.parameters)}});
  }

  Json from(const Diagnostic& diagnostic) const {
    return Json::object({{"kind", diagnostic.kind},
                         {"cause", diagnostic.advice.cause},
                         {"fix", diagnostic.advice.fix},
                         {"parameters", names(diagnostic.parameters)}});
  }

  Json from(const DdpVerdict& verdict) const {
    return Json::object({{"setting", spell(verdict.setting)},
                         {"applies", isTrainersSetting(findings_, verdict.setting)},
                         {"outcome", outcomeOf(verdict.fault)},
                         {"kind", spell(verdict.fault)},
                         {"cause", adviceOn(verdict.fault).cause},
                         {"fix", adviceOn(verdict.fault).fix},
                         {"parameter", verdict.parameter ? name(*verdict.parameter) : nullptr}});
  }

  Json from(const Segment& segment) const {
    return Json::object({{"kind", spell(segment.kind)},
                         {"node", segment.node},
                         {"module", checkpointedModule(findings_, segment)},
                         {"forward", orNull(segment.forward)},
                         {"depth", segment.depth},
                         {"at_us", segment.at},
                         {"recompute_us", segment.recompute},
                         {"saved_bytes", segment.savedBytes},
                         {"parameters", names(segment.parameters)}});
  }

  Json from(const Sharing& sharing) const {
    const Parameter& parameter = findings_.parameters[sharing.parameter];
    return Json::object({{"parameter", name(sharing.parameter)},
                         {"aliases", parameter.aliases},
                         {"source", parameter.source},
                         {"uses", sharing.uses},
                         {"forwards", sharing.forwards},
                         {"tied", sharing.tied},
                         {"reused", sharing.reused},
                         {"outside", sharing.outside}});
  }

  Json from(const Table& table) const {
    return Json::object({{"parameter", name(table.parameter)},
                         {"split", program_.splits(table.parameter)},
                         {"lookups", table.lookups}});
  }

  Json buckets() const {
    Json items = Json::array();
    for (const auto [bucket, transfer] : llvm::zip(program_.buckets, prediction_.planned.buckets))
      items.push_back(Json::object({{"reason", spell(bucket.reason)},
                                    {"why", describe(bucket.reason)},
                                    {"bytes", transfer.bytes},
                                    {"pieces", bucket.pieces},
                                    {"ready_us", transfer.readyAt},
                                    {"start_us", transfer.start},
                                    {"end_us", transfer.end},
                                    {"parameters", names(bucket.parameters())}}));
    return items;
  }

  const Findings& findings_;
  const Program& program_;
  const Prediction& prediction_;
};

} // namespace

std::string explainAsJson(const Schedule& schedule, const Prediction& prediction) {
  return textOf(JsonReport(schedule, prediction).run());
}

std::string fitAsJson(const FitTable& table) {
  const auto fromRow = [&](const FitRow& row) {
    const std::optional<Saving> saving = row.setup.lastSaving;
    return Json::object({{"checkpoint_every", orNull(row.setup.checkpointEvery)},
                         {"gradient_views", row.setup.gradientViews},
                         {"quantized", row.setup.quantized},
                         {"last_saving", saving ? Json(spell(*saving)) : nullptr},
                         {"batch_size", row.batch},
                         {"memory", memoryAsJson(table.device, row.predicted)},
                         {"speed", speedAsJson(row.predicted)}});
  };
  std::vector<Json> advice;
  if (const std::optional<Shards>& shards = table.shards)
    advice.push_back(Json::object({{"kind", shards->ofOptimizer ? "shard-optimizer" : "shard"},
                                   {"text", describe(*shards)},
                                   {"bytes", shards->bytes},
                                   {"count", shards->count}}));
  return textOf({{"job", settingsAsJson(table.settings)},
                 {"fits", table.fastest.has_value()},
                 {"fastest", orNull(table.fastest)},
                 {"rows", each(table.rows, fromRow)},
                 {"advice", advice},
                 {"device", deviceAsJson(table.device)},
                 {"ranks", table.ranks},
                 {"assumptions", table.assumptions}});
}

} // namespace gradplan
