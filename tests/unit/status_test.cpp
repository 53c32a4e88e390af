#include "runtime/protocol/messages/status.h"

#include "runtime/protocol/checks/idle_watch.h"
#include "runtime/protocol/messages/opening.h"
#include "runtime/protocol/planning/phases.h"
#include "runtime/protocol/planning/replanner.h"
#include "tests/unit/support.h"

namespace gradplan {
namespace {

template <typename Message, typename Combine>
Message merged(Message a, Message b, Combine combine) {
  std::ranges::transform(a.words, b.words, a.words.begin(), combine);
  return a;
}

TEST(Status, MergesWhatAnyRankSaid) {
  Status first(7, 20, {2, 1});
  Status second = first;
  first.add(RankFact::Threw, 0);
  first.write(0, {.contributions = 1, .gradients = {0, kDense}});
  second.add(RankFact::Threw, 19);
  second.add(RankFact::LeftPlan, 8);
  second.write(0, {.contributions = 1 << 20, .gradients = {0, kLate}});
  second.write(1, {.wrapper = kSyncs});

  const Status all = merged(first, second, std::bit_or<>());
  EXPECT_TRUE(all.roundsAgree());
  EXPECT_THAT(all.ranksThat(RankFact::Threw), ElementsAre(0, 19));
  EXPECT_THAT(all.ranksThat(RankFact::LeftPlan), ElementsAre(8));
  EXPECT_THAT(all.read(0).gradients, ElementsAre(0, kDense | kLate));
  EXPECT_THAT(all.read(1).gradients, ElementsAre(0));
  EXPECT_EQ(all.read(0).contributions, 1 + (1 << 20));
  EXPECT_EQ(all.read(0).wrapper, 0);
  EXPECT_EQ(all.read(1).wrapper, kSyncs);
}

TEST(Status, ShowsRanksInDifferentRounds) {
  for (uint64_t other = 0; other < 20; ++other)
    EXPECT_EQ(merged(Status(7, 2, {}), Status(other, 2, {}), std::bit_or<>()).roundsAgree(),
              other == 7);
}

TEST(Status, ShowsWhetherLayoutsDiffer) {
  const auto areAlike = [](Vote ours, Vote theirs) {
    Status first(7, 2, {0});
    Status second = first;
    first.write(0, {.layouts = ours});
    second.write(0, {.layouts = theirs});
    return merged(first, second, std::bit_or<>()).read(0).layouts.isUnanimous();
  };
  EXPECT_TRUE(areAlike(Vote(6), Vote(6)));
  EXPECT_TRUE(areAlike(Vote(6), Vote()));
  EXPECT_FALSE(areAlike(Vote(6), Vote(7)));
  EXPECT_FALSE(areAlike(Vote(0), Vote(uint64_t{1} << 63)));
}

TEST(Route, FollowsFromTheMergedFacts) {
  EXPECT_EQ(chooseRoute(kChanged, true), Route::Untouched);
  EXPECT_EQ(chooseRoute(kDense, true), Route::Untouched);
  EXPECT_EQ(chooseRoute(kDense | kChanged, true), Route::Bucket);
  EXPECT_EQ(chooseRoute(kDense | kChanged, false), Route::Repair);
  EXPECT_EQ(chooseRoute(kDense | kChanged | kLate, true), Route::Repair);
  EXPECT_EQ(chooseRoute(kSparse | kChanged, true), Route::Gather);
  EXPECT_EQ(chooseRoute(kDense | kSparse | kChanged, false), Route::Repair);
}

TEST(Opening, IsEmptyForOneWrapperOutsideJoin) {
  const Opening alone({Opening::Wrapper{.syncs = true}}, {});
  EXPECT_THAT(alone.words, testing::IsEmpty());
  EXPECT_THAT(alone.launchOrder(), ElementsAre(0));
}

TEST(Opening, CarriesAllItsPartsAtOnce) {
  const Opening::Wrapper idle;
  const Opening::Wrapper syncs{.syncs = true, .lastForward = 1};
  const Opening all =
      merged(Opening({idle, syncs}, {Presence::Unwrapped, Presence::Wrapped}),
             Opening({idle, idle}, {Presence::Wrapped, Presence::OutOfInputs}), std::ranges::max);
  EXPECT_THAT(all.presences(), ElementsAre(Presence::Unwrapped, Presence::OutOfInputs));
  EXPECT_THAT(all.launchOrder(), ElementsAre(1));
}

TEST(Opening, OrdersWhatAnyRankSyncsByItsLastForward) {
  const Opening::Wrapper idle;
  const Opening::Wrapper dropped{.dropped = true};
  const auto ranAt = [](uint64_t time) { return Opening::Wrapper{false, true, time}; };
  const Opening all =
      merged(Opening({ranAt(90), ranAt(20), idle, idle, dropped, dropped}, {}),
             Opening({ranAt(5), idle, ranAt(4), idle, ranAt(1), dropped}, {}), std::ranges::max);
  EXPECT_THAT(all.launchOrder(), ElementsAre(0, 2, 1));
  EXPECT_FALSE(all.isDroppedEverywhere(4));
  EXPECT_TRUE(all.isDroppedEverywhere(5));
}

TEST(Replanner, BacksOffWhileAJobNeverSettles) {
  Replanner replanner(1);
  std::vector<int> replans;
  for (int round = 1; round <= 100; ++round) {
    replanner.observe({kOffPlan});
    if (replanner.isStale()) {
      replans.push_back(round);
      replanner.notePlanned(/*isFirst=*/false);
    }
  }
  EXPECT_THAT(replans, ElementsAre(3, 15, 63));
}

TEST(Replanner, ForgivesRareDepartures) {
  Replanner replanner(1);
  for (uint32_t round = 0; round < 1000; ++round) {
    replanner.observe(round % (Replanner::kRoundsToForgive + 1) == 0 ? kOffPlan : kDense);
    EXPECT_FALSE(replanner.isStale());
  }
}

TEST(PhaseCycle, ForeseesEveryRoundOfAnyPeriod) {
  for (uint32_t period = 2; period <= PhaseCycle::kLongestPeriod; ++period) {
    SCOPED_TRACE(period);
    PhaseCycle cycle;
    for (uint32_t round = 0; round < 200; ++round) {
      const Phase phase = round % period == 0 ? 7 : 9;
      if (round >= (2 * period) + PhaseCycle::kProofRounds) {
        EXPECT_EQ(cycle.expected(), phase);
      }
      cycle.observe(phase);
    }
    cycle.observe(11);
    EXPECT_EQ(cycle.expected(), std::nullopt);
  }
}

TEST(PhaseCycle, SeesNoneInASteadyJob) {
  PhaseCycle cycle;
  for (int round = 0; round < 200; ++round) {
    cycle.observe(round < 3 ? round : 3);
    EXPECT_EQ(cycle.expected(), std::nullopt);
  }
}

TEST(IdleWatch, CountsOnlyRoundsInWhichAParameterCouldTrain) {
  const Findings findings{.parameters = {{.name = "thawed"}, {.name = "once"}}};
  IdleWatch watch(2);
  for (int round = 0; round < 10; ++round)
    EXPECT_THAT(watch.observe({0, kTrainable | kDense}, findings), ElementsAre());
  for (unsigned round = 1; round < 10; ++round) {
    const auto warnings = watch.observe({kTrainable, kTrainable}, findings);
    if (round == IdleWatch::kPatienceRounds)
      EXPECT_THAT(warnings, ElementsAre(HasSubstr("rank: thawed. Cause")));
    else
      EXPECT_THAT(warnings, ElementsAre());
  }
}

} // namespace
} // namespace gradplan
