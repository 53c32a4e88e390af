#include "tests/unit/random_job.h"

#include "planner/cost/cost_model.h"
#include "planner/report/diff.h"
#include "planner/report/explain.h"
#include "tests/unit/support.h"

namespace gradplan {
namespace {

TEST(RandomJobs, RoundTripExplainAndDiff) {
  for (uint64_t seed = 0; seed < 200; ++seed) {
    Dice dice(seed);
    const Graph graph = randomGraph(dice, 1 + dice.below(20), 2);
    const Schedule plan = randomPlan(dice, graph, 2);
    ASSERT_EQ(valueOf(parseGraph(print(graph))), graph) << seed;
    ASSERT_EQ(valueOf(parseSchedule(print(plan))), plan) << seed;
    ASSERT_THAT(explain(plan, predict(plan)), HasSubstr("get a gradient")) << seed;
    if (plan.program.buckets.empty())
      continue;
    Schedule changed = plan;
    changed.program.buckets.pop_back();
    ASSERT_EQ(diff(plan, changed, DiffScope::Findings), "") << seed;
    ASSERT_THAT(diff(plan, changed, DiffScope::Decisions), HasSubstr("bucket")) << seed;
  }
}

} // namespace
} // namespace gradplan
