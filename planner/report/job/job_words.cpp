#include "planner/report/job/job_words.h"

#include "planner/ir/error.h"
#include "planner/report/words.h"

#include <llvm/ADT/StringExtras.h>

#include <cmath>

namespace gradplan {
namespace {

/// To three digits, which is more than a prediction deserves.
std::string rateInWords(double rate) {
  if (rate < 100)
    return compose(rate < 10 ? "{0:f2}" : "{0:f1}", rate);
  const double unit = std::pow(10, std::floor(std::log10(rate)) - 2);
  return compose("{0:N}", std::llround(std::min(std::round(rate / unit) * unit, 1e18)));
}

std::string durationInWords(Microseconds time) {
  return time < 1'000'000 ? timeInWords(time)
                          : compose("{0:f2} s", static_cast<double>(time) / 1e6);
}

std::string checkpointsInWords(const Setup& setup) {
  const std::optional<uint32_t> every = setup.checkpointEvery;
  if (setup.lastSaving)
    return "memory budget";
  if (!every)
    return "as written";
  if (*every < 2)
    return *every == 0 ? "none" : "every layer";
  return compose("1 layer in {0}", *every);
}

std::string savingsInWords(const Setup& setup) {
  constexpr std::array kUnderBudget{"loss in chunks", "+ one copy of gradients",
                                    "+ sharded optimizer"};
  if (setup.lastSaving)
    return kUnderBudget.at(static_cast<size_t>(*setup.lastSaving));
  llvm::SmallVector<llvm::StringRef> savings;
  if (setup.gradientViews)
    savings.emplace_back("gradient views");
  if (setup.quantized)
    savings.emplace_back("nf4 base");
  return llvm::join(savings, ", ");
}

/// What the job asks of a card from before Ampere, and the card does not have.
std::string gapsInWords(const Job& job) {
  const auto is = [&](llvm::StringRef name, llvm::StringRef value) {
    return llvm::any_of(job.settings, [&](auto& s) { return s.name == name && s.value == value; });
  };
  std::string words;
  if (is("autocast", "bfloat16") || (is("autocast", "off") && is("weights", "bfloat16")))
    words += " Expect several times less, as this card has tensor cores only for float16.";
  if (is("attention", "flash"))
    words += " FlashAttention 2 does not run on this card: use sdpa.";
  return words;
}

} // namespace

std::string fitInWords(const Device& device, const JobPrediction& predicted) {
  const std::string peak = sizeInWords(predicted.peak.parts.total());
  const std::string margin =
      predicted.margin > 0 ? compose(" and a margin of {0}", sizeInWords(predicted.margin)) : "";
  if (!predicted.fits)
    return compose("A step needs {0}{1} on {2}.", peak, margin, device.name);
  return compose("{0}: a step needs {1}{2}, of {3} on {4}.",
                 *predicted.fits ? "It fits" : "It does not fit", peak, margin,
                 sizeInWords(device.memory), device.name);
}

std::string peakInWords(const Site& site) {
  if (site.stage == Stage::Update)
    return "The peak is in the optimizer's step.";
  return compose("The peak is in {0}, at {1}{2}{3}.",
                 site.stage == Stage::Recompute ? "a recompute" : spell(site.stage), site.name,
                 site.module.empty() ? "" : " in ", site.module);
}

std::string partsInWords(const MemoryParts& parts) {
  std::vector<std::string> items;
  for (const auto& [id, label, bytes] : kMemoryParts) {
    if (parts.*bytes > 0)
      items.push_back(compose("{0} {1}", label, sizeInWords(parts.*bytes)));
  }
  return llvm::join(items, ", ");
}

std::string speedInWords(const Job& job, const JobPrediction& predicted) {
  std::string words = compose("A step takes about {0}", durationInWords(predicted.duration));
  if (job.training.microBatches > 1)
    words += compose(" for {0} micro-batches", job.training.microBatches);
  if (job.batch.tokens > 0)
    words += compose(": {0} tokens a second on each rank", rateInWords(predicted.tokensPerSecond));
  else if (job.batch.samples > 0)
    words +=
        compose(": {0} samples a second on each rank", rateInWords(predicted.samplesPerSecond));
  return words + '.' + (predicted.isBeforeAmpere ? gapsInWords(job) : "");
}

std::vector<std::string> settingsInWords(llvm::ArrayRef<Setting> settings) {
  constexpr size_t kWidth = 96;
  std::vector<std::string> lines;
  for (const auto& [name, value, isDefault] : settings) {
    const std::string words = compose("{0}: {1}{2}", name, value, isDefault ? "*" : "");
    if (lines.empty() || lines.back().size() + words.size() > kWidth)
      lines.push_back(words);
    else
      lines.back() += "; " + words;
  }
  return lines;
}

std::string describe(const Remedy& remedy) {
  std::string words;
  for (const Change& change : remedy.changes) {
    if (!words.empty())
      words += &change == &remedy.changes.back() ? " and " : ", ";
    words += change.inWords(&Wording::action);
  }
  words.front() = llvm::toUpper(words.front());
  const int64_t more = remedy.timePercent - 100;
  const std::string time =
      more == 0 ? "the same time"
                : compose("{0}% {1} time", std::abs(more), more > 0 ? "more" : "less");
  return compose("{0}: {1}, in {2}.", words, sizeInWords(remedy.peak), time);
}

std::string howToFollow(const Remedy& remedy, Trainer trainer) {
  const std::string arguments = llvm::join(trainerArguments(remedy.changes, trainer), ", ");
  return llvm::join(optionsFor(remedy.changes), " ") +
         (arguments.empty() ? "" : compose("   (for the trainer: {0})", arguments));
}

std::string describe(const Shards& shards) {
  if (shards.ofOptimizer)
    return compose("The {0} of optimizer state must be sharded over at least {1} ranks, with "
                   "--shard-optimizer or a memory budget.",
                   sizeInWords(shards.bytes), shards.count);
  return compose("Weights, gradients and optimizer state alone take {0}. FSDP would have to shard "
                 "them over at least {1} GPUs.",
                 sizeInWords(shards.bytes), shards.count);
}

std::string describe(const FitTable& table) {
  const bool hasTokens = table.rows.front().predicted.tokensPerSecond > 0;
  const auto line = [](auto&&... cells) {
    return llvm::StringRef(compose("  {0,-15}{1,-25}{2,5}{3,12}{4,11}  {5}", cells...))
               .rtrim()
               .str() +
           '\n';
  };
  std::string text = std::string(kJobHeading) + '\n';
  for (const std::string& words : settingsInWords(table.settings))
    text += "  " + printable(words) + '\n';
  text += '\n' + printable(compose("The largest batch on each of {0}, with {1} on {2}:",
                                   counted(table.ranks, "rank"), sizeInWords(table.device.memory),
                                   table.device.name));
  text += "\n\n" +
          line("Checkpoints", "With", "Batch", "Peak", hasTokens ? "Tokens/s" : "Samples/s", "");
  for (size_t i = 0; i < table.rows.size(); ++i) {
    const auto& [setup, batch, predicted] = table.rows[i];
    const double rate = hasTokens ? predicted.tokensPerSecond : predicted.samplesPerSecond;
    const char* ifFits = table.fastest == i ? "fastest" : "";
    text += line(checkpointsInWords(setup), savingsInWords(setup),
                 batch > 0 ? std::to_string(batch) : "-", sizeInWords(predicted.peak.parts.total()),
                 batch > 0 ? rateInWords(rate) : "-", batch > 0 ? ifFits : "no batch fits");
  }
  if (!table.fastest)
    text += "\nNo replica fits.\n";
  if (table.shards)
    text += "  " + describe(*table.shards) + '\n';
  text += "\nAssumed, for the least batch\n";
  for (const std::string& assumption : table.assumptions)
    text += "  " + printable(assumption) + '\n';
  return text;
}

} // namespace gradplan
