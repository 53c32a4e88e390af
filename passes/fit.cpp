// At any moment of a step, memory is a linear function of the batch. The peak is the highest of
// those lines, so it is convex, and the line through two traced batches bounds it from below on
// either side of them. That finds the largest batch in about three traces.

#include "passes/fit.h"

#include "planner/cost/cost_model.h"
#include "planner/cost/memory_model.h"
#include "planner/ir/error.h"

#include <map>
#include <numeric>

namespace gradplan {
namespace {

/// Where a model's memory hardly grows with its batch, the search must end somewhere.
constexpr int64_t kLargestBatch = 1 << 16;

class FitSearch {
public:
  FitSearch(TraceStep trace, const Target& target, int64_t leastBatch)
      : trace_(trace), target_(target), leastBatch_(leastBatch) {}

  llvm::Error addRow(const Setup& setup) {
    tried_.clear();
    for (std::optional<int64_t> batch = leastBatch_; batch; batch = nextBatch()) {
      if (auto error = tryBatch(setup, *batch))
        return error;
    }
    const int64_t batch = largestThatFits();
    table_.rows.push_back({setup, batch, tried_.at(std::max(batch, leastBatch_))});
    return llvm::Error::success();
  }

  FitTable finish() {
    double most = -1;
    for (size_t i = 0; i < table_.rows.size(); ++i) {
      const FitRow& row = table_.rows[i];
      if (row.batch > 0 && row.predicted.samplesPerSecond > most)
        std::tie(table_.fastest, most) = std::pair(i, row.predicted.samplesPerSecond);
    }
    if (!table_.fastest)
      table_.shards = table_.rows.back().predicted.shards;
    return table_;
  }

private:
  llvm::Error tryBatch(const Setup& setup, int64_t batch) {
    std::string& graph =
        graphs_[{setup.checkpointEvery, setup.quantized, setup.lastSaving.has_value(), batch}];
    if (graph.empty())
      graph = trace_(setup, batch);
    Target target = target_;
    target.gradientViews = setup.gradientViews;
    // A budget of one byte takes every saving that is allowed.
    if (setup.lastSaving >= Saving::OneCopy)
      target.memoryBudget.emplace("1");
    if (setup.lastSaving != Saving::ShardedOptimizer)
      target.shardOptimizer = target.shardOptimizer.value_or(false);
    auto schedule = planText(graph, target);
    if (!schedule)
      return schedule.takeError();
    const Findings& findings = schedule->findings;
    const std::optional<JobPrediction> predicted = predict(*schedule).job;
    if (!predicted || !findings.memory || !predicted->fits)
      return makeError("the size of the device is not known; give it, as in --device cpu,64GiB");
    tried_[batch] = *predicted;
    if (table_.rows.empty() && tried_.size() == 1) {
      table_ = {.device = findings.memory->job.device,
                .ranks = findings.link.value_or(Link()).ranks,
                .settings = findings.memory->job.settings,
                .assumptions = findings.assumptions};
      std::erase_if(table_.settings, [](const Setting& setting) {
        return setting.name == "batch" || setting.name == "checkpointing";
      });
    }
    return llvm::Error::success();
  }

  int64_t largestThatFits() const {
    int64_t largest = 0;
    for (const auto& [batch, predicted] : tried_)
      largest = predicted.fits == true ? batch : largest;
    return largest;
  }

  /// Where the line through two tried batches reaches the device's size.
  double crossing(int64_t a, int64_t b) const {
    const auto peakAt = [&](int64_t batch) {
      return static_cast<double>(tried_.at(batch).peak.parts.total());
    };
    const double slope = (peakAt(b) - peakAt(a)) / static_cast<double>(b - a);
    const double room = static_cast<double>(largestPeak(table_.device)) - peakAt(a);
    return slope > 0 ? static_cast<double>(a) + (room / slope) : kLargestBatch;
  }

  std::optional<int64_t> nextBatch() const {
    const int64_t low = largestThatFits();
    if (low == 0)
      return std::nullopt;
    const auto fitting = tried_.find(low);
    const auto tooLarge = std::next(fitting);
    const bool isBracketed = tooLarge != tried_.end();

    double bound = isBracketed ? static_cast<double>(tooLarge->first - 1) : kLargestBatch;
    if (fitting != tried_.begin())
      bound = std::min(bound, crossing(std::prev(fitting)->first, low));
    if (isBracketed && std::next(tooLarge) != tried_.end())
      bound = std::min(bound, crossing(tooLarge->first, std::next(tooLarge)->first));
    const auto high = static_cast<int64_t>(std::max(bound, 0.0));
    if (high <= low)
      return std::nullopt;

    // Near the answer the bound is exact. Far from it, or where the peak is flat, halve or double.
    if (isBracketed)
      return high < tooLarge->first - 1 ? high : std::midpoint(high, low);
    const int64_t growth = tried_.size() == 1 ? 2 : 4;
    return std::min(std::max(guessLargestBatch(low, fitting->second), growth * low), high);
  }

  TraceStep trace_;
  const Target& target_;
  int64_t leastBatch_;
  std::map<std::tuple<std::optional<uint32_t>, bool, bool, int64_t>, std::string> graphs_;
  /// For the row at hand, by batch.
  std::map<int64_t, JobPrediction> tried_;
  FitTable table_;
};

} // namespace

llvm::Expected<FitTable> searchFit(TraceStep trace, const FitChoices& choices,
                                   const Target& target) {
  std::vector<Setup> setups;
  setups.reserve(choices.checkpointEvery.size());
  for (const std::optional<uint32_t> every : choices.checkpointEvery)
    setups.push_back({.checkpointEvery = every, .gradientViews = target.gradientViews});
  if (setups.empty())
    setups.push_back({.gradientViews = target.gradientViews});
  Setup underBudget = setups.back();
  // Each further row adds one saving to the one before it.
  if (!target.gradientViews)
    setups.push_back({.checkpointEvery = setups.back().checkpointEvery, .gradientViews = true});
  if (choices.mayQuantize)
    setups.push_back({setups.back().checkpointEvery, /*quantized=*/true, /*gradientViews=*/true});
  for (const Saving saving : {Saving::ChunkedLoss, Saving::OneCopy, Saving::ShardedOptimizer}) {
    underBudget.lastSaving = saving;
    setups.push_back(underBudget);
  }
  if (target.shardOptimizer.has_value() || target.ranks == 1U) // All rows shard, or none can.
    setups.pop_back();

  FitSearch search(trace, target, choices.leastBatch);
  for (const Setup& setup : setups) {
    if (auto error = search.addRow(setup))
      return error;
  }
  return search.finish();
}

} // namespace gradplan
