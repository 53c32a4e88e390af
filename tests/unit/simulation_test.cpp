#include "tests/unit/simulation.h"

#include "passes/pipeline.h"
#include "planner/report/diff.h"
#include "planner/report/explain.h"
#include "tests/unit/random_job.h"
#include "tests/unit/support.h"

namespace gradplan {
namespace {

uint64_t setting(const char* name, uint64_t otherwise) {
  const char* value = std::getenv(name);
  return value && *value ? std::stoull(value) : otherwise;
}

TEST(Simulation, KeepsOneOrderCountsEachContributionOnceAndNeverDeadlocks) {
  const uint64_t first = setting("SEED", 0);
  const uint64_t end = first + setting("SEEDS", 5000);
  for (uint64_t seed = first; seed < end; ++seed)
    ASSERT_EQ(simulate(seed), "") << "Replay with: make simulate SEED=" << seed << " SEEDS=1";
}

TEST(RandomJobs, RoundTripAndExplain) {
  for (uint64_t seed = 0; seed < 200; ++seed) {
    Dice dice(seed);
    const Graph graph = randomGraph(dice, 1 + dice.below(20), 2);
    const Schedule plan = randomPlan(dice, graph, 2);
    ASSERT_EQ(valueOf(parseGraph(print(graph))), graph) << seed;
    ASSERT_EQ(valueOf(parseSchedule(print(plan))), plan) << seed;
    ASSERT_EQ(diff(plan, plan, DiffScope::Decisions), "") << seed;
    ASSERT_THAT(explain(plan), HasSubstr("get a gradient")) << seed;
  }
}

} // namespace
} // namespace gradplan
