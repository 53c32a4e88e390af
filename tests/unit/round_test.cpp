#include "runtime/protocol/launch_queue.h"

#include "tests/unit/support.h"

#include <random>

namespace gradplan {
namespace {

/// Parameter i has bucket i, which comes after `after[i]` of the model's collectives.
Program oneBucketEach(llvm::ArrayRef<uint32_t> contributions, llvm::ArrayRef<uint32_t> after = {}) {
  Program program;
  for (ParameterId id = 0; id < contributions.size(); ++id)
    program.buckets.push_back(
        {.after = after.empty() ? 0 : after[id], .operands = {{id, contributions[id]}}});
  return program;
}

/// Plays events against one wrapper: a digit is a contribution and `*` is the model's collective.
/// Returns them with a letter for each launch, and `|` where backward ends.
std::string play(Progress& progress, llvm::StringRef events) {
  std::string log;
  const auto launch = [&](size_t, size_t bucket) { log += static_cast<char>('A' + bucket); };
  progress.beginRound();
  LaunchQueue round({&progress});
  round.advance(launch);
  for (const char event : events) {
    if (event == '*')
      round.yieldToModel(launch);
    else
      progress.contribute(event - '0');
    log += event;
    round.advance(launch);
  }
  log += '|';
  round.finish(launch);
  return log;
}

Progress following(const Program& program) {
  Progress progress(program.buckets.size());
  progress.follow(program);
  return progress;
}

TEST(LaunchQueue, LaunchesABucketAtItsLastContribution) {
  Progress progress = following(oneBucketEach({0, 2, 1}));
  EXPECT_EQ(play(progress, "112"), "A11B2C|");
  EXPECT_FALSE(progress.isLate(1));
}

TEST(LaunchQueue, MarksAnExtraContributionLate) {
  Progress progress = following(oneBucketEach({1, 1}));
  EXPECT_EQ(play(progress, "001"), "0A01B|");
  EXPECT_TRUE(progress.isLate(0));
  EXPECT_FALSE(progress.isLate(1));
  play(progress, "01");
  EXPECT_FALSE(progress.isLate(0));
}

TEST(LaunchQueue, GoesPastASkippedBucket) {
  Progress progress = following(oneBucketEach({1, 1, 1, 1}));
  EXPECT_EQ(play(progress, "02"), "0A2BC|D");
}

TEST(LaunchQueue, LearnsToWaitForAStraggler) {
  Progress progress = following(oneBucketEach({1, 1, 1}));
  EXPECT_EQ(play(progress, "102"), "1AB02C|");
  EXPECT_TRUE(progress.isLate(0));
  EXPECT_EQ(play(progress, "102"), "10AB2C|");
  EXPECT_FALSE(progress.isLate(0));
}

TEST(LaunchQueue, LearnsStragglersFromTheTracedRound) {
  Progress progress(3);
  EXPECT_EQ(play(progress, "102"), "102|");
  progress.follow(oneBucketEach({1, 1, 1}));
  EXPECT_EQ(play(progress, "102"), "10AB2C|");
}

TEST(LaunchQueue, KeepsBucketsInTheirPlaceAmongCollectives) {
  Progress progress = following(oneBucketEach({1, 1, 1}, {0, 1, 1}));
  EXPECT_EQ(play(progress, "0*12"), "0A*1B2C|");
  EXPECT_EQ(play(progress, "012*"), "0A12*BC|");
  EXPECT_EQ(play(progress, "**012"), "A*BC*012|");
  EXPECT_EQ(play(progress, "012"), "0A12|BC");
}

TEST(LaunchQueue, WrappersLaunchOneAfterAnother) {
  Progress first = following(oneBucketEach({1}));
  Progress second = following(oneBucketEach({1}));
  first.beginRound();
  second.beginRound();
  std::vector<size_t> launched;
  const auto launch = [&](size_t wrapper, size_t) { launched.push_back(wrapper); };
  LaunchQueue round({&first, &second});
  second.contribute(0);
  round.advance(launch);
  EXPECT_THAT(launched, ElementsAre());
  first.contribute(0);
  round.advance(launch);
  EXPECT_THAT(launched, ElementsAre(0, 1));
}

TEST(LaunchQueue, AnyContributionsGiveTheSameCollectivesAndNoneIsLost) {
  constexpr uint32_t kParameters = 6;
  for (unsigned seed = 0; seed < 500; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    std::vector<uint32_t> contributions(kParameters);
    std::vector<uint32_t> after(kParameters);
    std::ranges::generate(contributions, [&] { return random() % 3; });
    std::ranges::generate(after, [&] { return random() % 3; });
    llvm::sort(after);
    std::vector ranks(4, following(oneBucketEach(contributions, after)));

    for (int step = 0; step < 4; ++step) {
      const size_t collectives = random() % 4;
      std::vector<std::string> issued;
      for (Progress& rank : ranks) {
        std::string events(random() % 14, ' ');
        std::ranges::generate(events, [&] { return '0' + (random() % kParameters); });
        events.append(collectives, '*');
        std::ranges::shuffle(events, random);

        std::string log = play(rank, events);
        for (ParameterId id = 0; id < kParameters; ++id) {
          const size_t launch = log.find(static_cast<char>('A' + id));
          ASSERT_NE(launch, std::string::npos);
          EXPECT_EQ(rank.isLate(id), log.find(static_cast<char>('0' + id), launch) != log.npos);
        }
        std::erase_if(log, [](char c) { return c == '|' || std::isdigit(c); });
        issued.push_back(log);
      }
      EXPECT_THAT(issued, testing::Each(issued.front()));
    }
  }
}

} // namespace
} // namespace gradplan
