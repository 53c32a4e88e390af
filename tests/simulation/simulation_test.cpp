#include "tests/simulation/simulation.h"

#include <gmock/gmock.h>

namespace gradplan::simulation {
namespace {

uint64_t setting(const char* name, uint64_t otherwise) {
  const char* value = std::getenv(name);
  return value && *value ? std::stoull(value) : otherwise;
}

TEST(Simulation, KeepsOneOrderGivesEachRankTheMeanAndNeverDeadlocks) {
  const uint64_t first = setting("SEED", 0);
  const uint64_t end = first + setting("SEEDS", 5000);
  Coverage coverage;
  for (uint64_t seed = first; seed < end; ++seed)
    ASSERT_EQ(simulate(seed, coverage), "") << "Replay: make simulate SEED=" << seed << " SEEDS=1";
}

TEST(Simulation, ReachesEveryKindOfRound) {
  Coverage coverage;
  for (uint64_t seed = 0; seed < 300; ++seed)
    simulate(seed, coverage);
  for (const char* kind :
       {"overlapped buckets", "repairs", "replans", "abandoned rounds", "local passes",
        "rounds without inputs", "lost ranks", "buckets without room"})
    EXPECT_GT(coverage[kind], 0) << kind;
}

} // namespace

} // namespace gradplan::simulation
