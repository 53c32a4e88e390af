#include "passes/recompute/evictions.h"
#include "planner/cost/eviction_sweep.h"
#include "tests/unit/random_tape.h"
#include "tests/unit/support.h"

namespace gradplan {
namespace {

/// The time that it takes to make these again, while all other saved values are kept.
Microseconds timeToReplay(const Tape& tape, llvm::ArrayRef<ValueId> evicted) {
  const std::vector<bool> runs = tape.operatorsFor(evicted, [&](ValueId id) {
    return tape.values[id].isSaved && !llvm::is_contained(evicted, id);
  });
  Microseconds time = 0;
  for (size_t op = 0; op < runs.size(); ++op)
    time += runs[op] ? tape.operators[op].time : 0;
  return time;
}

double costOf(const Tape& tape, llvm::ArrayRef<ValueId> evicted, double price) {
  int64_t freed = 0;
  for (const ValueId id : evicted)
    freed += tape.values[id].bytes;
  return static_cast<double>(timeToReplay(tape, evicted)) - (price * static_cast<double>(freed));
}

double leastCost(const Tape& tape, llvm::ArrayRef<ValueId> saved, double price) {
  double least = 0;
  for (unsigned set = 0; set < 1U << saved.size(); ++set) {
    std::vector<ValueId> evicted;
    for (size_t i = 0; i < saved.size(); ++i) {
      if (((set >> i) & 1U) != 0)
        evicted.push_back(saved[i]);
    }
    least = std::min(least, costOf(tape, evicted, price));
  }
  return least;
}

TEST(Evictions, MatchBruteForceAtEveryPrice) {
  for (unsigned seed = 0; seed < 500; ++seed) {
    std::mt19937 random(seed);
    const Tape tape = randomTape(random, 10);
    std::vector<ValueId> saved;
    for (ValueId id = 0; id < tape.values.size(); ++id) {
      if (tape.values[id].isSaved)
        saved.push_back(id);
    }
    std::vector<ValueId> evicted;
    Microseconds time = 0;
    for (const Eviction& eviction : planEvictions(tape)) {
      // The best choice is a concave function of the price, so its corners decide.
      const double price = priceOf(eviction);
      const double least = leastCost(tape, saved, price);
      ASSERT_NEAR(costOf(tape, evicted, price), least, 1e-6) << seed;
      llvm::append_range(evicted, eviction.values);
      ASSERT_NEAR(costOf(tape, evicted, price), least, 1e-6) << seed;
      ASSERT_EQ(time += eviction.time, timeToReplay(tape, evicted)) << seed;
    }
    ASSERT_THAT(evicted, testing::UnorderedElementsAreArray(saved)) << seed;
  }
}

TEST(Evictions, CopeWithALongChainOfTemporaries) {
  Tape tape{.values = {{}}};
  for (uint32_t op = 0; op < 20'000; ++op) {
    tape.operators.push_back({"add", 1 + (op % 7), {op}});
    tape.values.push_back({64, op, op == 19'999});
  }
  EXPECT_THAT(planEvictions(tape), testing::ElementsAre(testing::Field(
                                       &Eviction::values, testing::ElementsAre(20'000))));
}

} // namespace
} // namespace gradplan
