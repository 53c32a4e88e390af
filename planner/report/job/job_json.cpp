#include "planner/report/job/job_json.h"

#include "planner/report/job/job_words.h"

namespace gradplan {
namespace {

Json unlessZero(auto number) {
  return number > 0 ? Json(number) : nullptr;
}

Json perSecond(int64_t perMillisecond) {
  return std::min(perMillisecond, INT64_MAX / 1000) * 1000;
}

} // namespace

Json deviceAsJson(const Device& device) {
  std::vector<Json::Member> rates;
  for (const auto [word, rate] : llvm::zip(Spelling<Arithmetic>::words, device.rates))
    rates.emplace_back(word, perSecond(rate));
  return Json::object({{"name", device.name},
                       {"memory_bytes", unlessZero(device.memory)},
                       {"bytes_per_second", perSecond(device.bandwidth)},
                       {"flops_per_second", Json::object(rates)}});
}

Json memoryAsJson(const Device& device, const JobPrediction& predicted) {
  const auto& [site, at, parts] = predicted.peak;
  return Json::object({{"fits", predicted.fits ? Json(*predicted.fits) : nullptr},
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

Json remediesAsJson(llvm::ArrayRef<Remedy> remedies) {
  return each(remedies, [](const Remedy& remedy) {
    return Json::object({{"kind", spell(remedy.kind)},
                         {"text", describe(remedy)},
                         {"bytes", unlessZero(remedy.bytes)},
                         {"count", unlessZero(remedy.count)}});
  });
}

Json fitAsJson(const FitTable& table) {
  const auto fromRow = [&](const FitRow& row) {
    const std::optional<uint32_t> every = row.setup.checkpointEvery;
    const std::optional<Saving> saving = row.setup.lastSaving;
    return Json::object({{"checkpoint_every", every ? Json(*every) : nullptr},
                         {"gradient_views", row.setup.gradientViews},
                         {"quantized", row.setup.quantized},
                         {"last_saving", saving ? Json(spell(*saving)) : nullptr},
                         {"batch_size", row.batch},
                         {"memory", memoryAsJson(table.device, row.predicted)},
                         {"speed", speedAsJson(row.predicted)}});
  };
  return Json::object(
      {{"fits", table.fastest.has_value()},
       {"fastest", table.fastest ? Json(static_cast<int64_t>(*table.fastest)) : nullptr},
       {"rows", each(table.rows, fromRow)},
       {"advice", remediesAsJson(table.remedies)},
       {"device", deviceAsJson(table.device)},
       {"ranks", table.ranks},
       {"assumptions", each(table.assumptions)}});
}

} // namespace gradplan
