#pragma once

#include "planner/ir/graph.h"
#include "runtime/protocol/replanner.h"
#include "runtime/torch/reducer.h"

namespace gradplan {

/// Keeps a reducer supplied with a plan: the one given, the one from the first round, and a new
/// one when that goes stale.
class PlanKeeper {
public:
  /// Throws a MismatchError for a given plan that does not fit.
  PlanKeeper(const Model& model, Reducer& reducer, const Options& options);

  const std::optional<Schedule>& schedule() const { return schedule_; }
  /// This rank's part in the latest planning, if it had one.
  const std::optional<Graph>& trace() const { return trace_; }
  int64_t plansMade() const { return plansMade_; }
  bool wantsTrace() const { return !schedule_ || (replanner_.isStale() && !options_.strict); }

  /// A collective, which takes all ranks' facts. `buildTrace` gives this rank's trace of the round.
  void afterRound(const Channel& channel, uint8_t wrapperFacts, llvm::ArrayRef<uint8_t> facts,
                  llvm::function_ref<std::optional<Graph>()> buildTrace);

private:
  void load(llvm::StringRef text);
  Link link(const Channel& channel, llvm::ArrayRef<uint8_t> facts);
  void plan(const Channel& channel);
  void follow(Schedule schedule);

  const Model& model_;
  Reducer& reducer_;
  const Options& options_;
  Replanner replanner_;
  std::optional<Schedule> schedule_;
  std::optional<Graph> trace_;
  std::optional<Link> link_;
  ParameterIds wholeTables_;
  int64_t plansMade_ = 0;
};

} // namespace gradplan
