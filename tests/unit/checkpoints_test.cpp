#include "passes/knapsack.h"
#include "tests/unit/support.h"

#include <random>

namespace gradplan {
namespace {

/// The time that a selection spares, if it fits.
std::optional<Microseconds> sparedBy(llvm::ArrayRef<Candidate> candidates,
                                     llvm::function_ref<bool(size_t)> keeps) {
  int64_t bytes = 0;
  Microseconds time = 0;
  for (size_t i = 0; i < candidates.size(); ++i) {
    bytes += keeps(i) ? candidates[i].bytes : 0;
    time += keeps(i) ? candidates[i].time : 0;
    if (bytes > std::max<int64_t>(candidates[i].room, 0))
      return std::nullopt;
  }
  return time;
}

TEST(Knapsack, MatchesBruteForce) {
  for (unsigned seed = 0; seed < 2000; ++seed) {
    std::mt19937 random(seed);
    const auto upTo = [&](int64_t most) {
      return std::uniform_int_distribution<int64_t>(0, most)(random);
    };
    std::vector<Candidate> candidates(upTo(10));
    for (Candidate& candidate : candidates)
      candidate = {.bytes = upTo(100), .time = upTo(50), .room = upTo(500) - 20};

    std::optional<Microseconds> best;
    for (unsigned set = 0; set < 1U << candidates.size(); ++set)
      best = std::max(best, sparedBy(candidates, [&](size_t i) { return ((set >> i) & 1U) != 0; }));
    const std::vector<bool> chosen = chooseToKeep(candidates);
    ASSERT_EQ(sparedBy(candidates, [&](size_t i) { return chosen[i]; }), best) << seed;
  }
}

TEST(Knapsack, PrefersTheLaterOfEqualSegments) {
  const std::vector<Candidate> equal(4, {.bytes = 10, .time = 5, .room = 25});
  EXPECT_THAT(chooseToKeep(equal), testing::ElementsAre(false, false, true, true));
}

TEST(Knapsack, FillsTheRoomAmongManySegmentsThatAllDiffer) {
  std::vector<Candidate> candidates;
  candidates.reserve(300);
  for (int64_t i = 0; i < 300; ++i)
    candidates.push_back(
        {.bytes = 1000 + (i * 37 % 501), .time = 1000 + (i * 37 % 501), .room = 200'000});
  const std::vector<bool> chosen = chooseToKeep(candidates);
  EXPECT_GT(sparedBy(candidates, [&](size_t i) { return chosen[i]; }), 198'000);
}

} // namespace
} // namespace gradplan
