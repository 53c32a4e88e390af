// Contributions are random numbers, so a mean shows whether each was counted once. What each pass
// should give comes from the script alone, and never from what the protocol decided.

#include "tests/simulation/simulation.h"

#include "planner/ir/error.h"

#include <cmath>

namespace gradplan::simulation {
namespace {

/// What the sum is divided by if the wrapper is averaged in this pass.
std::optional<int> divisorOf(const Step& step, size_t number, size_t wrapper) {
  int active = 0;
  bool isReached = false;
  for (const std::vector<Pass>& passes : step.passes) {
    if (number >= passes.size() || passes[number].feed == Pass::Feed::NoSyncForward)
      continue;
    active += 1;
    isReached |= llvm::any_of(passes[number].events, [&](const Event& event) {
      return event.parameter && event.wrapper == wrapper;
    });
  }
  const auto ranks = static_cast<int>(step.passes.size());
  if (!isReached || (step.kind != Step::Kind::Join && active < ranks))
    return std::nullopt;
  return step.countsIdleRanks ? ranks : active;
}

bool isRight(const std::map<int, Outcome>& ranks, ParameterId id, std::optional<int> divisor) {
  const auto localOf = [&](const Outcome& outcome) {
    return outcome.local ? (*outcome.local)[id] : std::nullopt;
  };
  std::optional<double> sum;
  for (const Outcome& outcome : llvm::make_second_range(ranks)) {
    if (const std::optional<double> local = localOf(outcome))
      sum = sum.value_or(0) + *local;
  }
  return llvm::all_of(llvm::make_second_range(ranks), [&](const Outcome& outcome) {
    const std::optional<double> result = outcome.result[id];
    if (!divisor || !sum)
      return result == localOf(outcome);
    return result == ranks.begin()->second.result[id] && result &&
           std::abs(*result - (*sum / *divisor)) < 1e-3;
  });
}

std::string checkMeans(const Script& script, const Ledger& ledger) {
  for (const auto& [key, ranks] : ledger) {
    const auto [step, number, wrapper] = key;
    const std::optional<int> divisor = divisorOf(script.steps[step], number, wrapper);
    for (ParameterId id = 0; id < script.wrappers[wrapper].job.parameters.size(); ++id) {
      if (!isRight(ranks, id, divisor))
        return compose("step {0}.{1} gets p{2} of wrapper {3} wrong", step, number, id, wrapper);
      if (llvm::all_of(llvm::make_second_range(ranks), [&](const Outcome& outcome) {
            return llvm::is_contained(outcome.rewritten, id);
          }))
        return compose("step {0}.{1} rewrites p{2}, which no rank had touched", step, number, id);
    }
  }
  return "";
}

} // namespace

std::string simulate(uint64_t seed, Coverage& coverage) {
  Dice dice(seed);
  const Script script = randomScript(dice);
  Fibers fibers(dice);
  Network network(fibers, script.ranks);
  Ledger ledger;
  std::string wrongEnd;
  const bool haveEnded = fibers.run(script.ranks, [&](int rank) {
    Trainer trainer({dice, script, fibers, network, ledger, coverage}, rank);
    const std::string error = trainer.play();
    const bool isAsWanted = script.error.empty() || trainer.hasDied()
                                ? error.empty()
                                : llvm::StringRef(error).contains(script.error);
    if (!isAsWanted && wrongEnd.empty())
      wrongEnd = compose("rank {0} ends with '{1}', not '{2}'", rank, error, script.error);
  });
  coverage["lost ranks"] += network.deadRank().has_value();
  if (!network.fault().empty())
    return network.fault();
  if (!wrongEnd.empty())
    return wrongEnd;
  if (!haveEnded)
    return "deadlock";
  if (script.error.empty() && !network.haveIssuedAlike())
    return "some ranks have issued more collectives than others";
  return checkMeans(script, ledger);
}

} // namespace gradplan::simulation
