#include "runtime/protocol/messages/hops.h"
#include "runtime/protocol/messages/network_interfaces.h"
#include "tests/unit/support.h"

#include <bit>
#include <deque>
#include <map>
#include <set>

namespace gradplan {
namespace {

/// Runs every rank's hops, and returns whose words each has by the end. A rank that is stuck has
/// none.
std::vector<std::set<int>> runHops(int size) {
  std::vector<std::set<int>> known(size);
  std::vector<size_t> next(size);
  std::vector<bool> hasSent(size);
  std::map<std::pair<int, int>, std::deque<std::set<int>>> inFlight;
  for (int rank = 0; rank < size; ++rank)
    known[rank] = {rank};

  const auto step = [&](int rank) {
    const auto hops = hopsOf(rank, size);
    if (next[rank] == hops.size())
      return false;
    const Hop& hop = hops[next[rank]];
    if (!hasSent[rank]) {
      if (hop.sends)
        inFlight[{rank, hop.peer}].push_back(known[rank]);
      hasSent[rank] = true;
      return true;
    }
    if (hop.receives) {
      auto& inbox = inFlight[{hop.peer, rank}];
      if (inbox.empty())
        return false;
      known[rank].merge(inbox.front());
      inbox.pop_front();
    }
    next[rank] += 1;
    hasSent[rank] = false;
    return true;
  };
  for (bool moved = true; std::exchange(moved, false);) {
    for (int rank = 0; rank < size; ++rank)
      moved |= step(rank);
  }

  for (const auto& [pair, inbox] : inFlight)
    EXPECT_TRUE(inbox.empty()) << pair.first << " to " << pair.second;
  for (int rank = 0; rank < size; ++rank) {
    if (next[rank] < hopsOf(rank, size).size())
      known[rank].clear();
  }
  return known;
}

TEST(Hops, BringEveryRanksWordsToEveryRank) {
  for (int size = 1; size <= 70; ++size)
    EXPECT_THAT(runHops(size), testing::Each(testing::SizeIs(size))) << size << " ranks";
}

TEST(Hops, GrowAsTheLogarithm) {
  for (const unsigned size : {2, 3, 8, 15, 1000, 1024, 100'000}) {
    for (unsigned rank = 0; rank < size; ++rank) {
      const auto hops = hopsOf(static_cast<int>(rank), static_cast<int>(size));
      ASSERT_LE(llvm::count_if(hops, std::mem_fn(&Hop::sends)), std::bit_width(size - 1));
    }
  }
}

TEST(Interfaces, FollowNcclsDefault) {
  EXPECT_EQ(chooseAsNccl("", {"lo", "docker0", "eth0", "ib0"}), "ib0");
  EXPECT_EQ(chooseAsNccl("", {"lo", "virbr0", "docker0", "eth0"}), "eth0");
  EXPECT_EQ(chooseAsNccl("", {"lo", "docker0"}), "docker0");
  EXPECT_EQ(chooseAsNccl("", {"lo"}), "lo");
  EXPECT_EQ(chooseAsNccl("", {}), std::nullopt);
}

TEST(Interfaces, FollowNcclsSetting) {
  const std::vector<std::string> names{"lo", "eth10", "eth1", "ens3"};
  EXPECT_EQ(chooseAsNccl("eth1", names), "eth10");
  EXPECT_EQ(chooseAsNccl("=eth1", names), "eth1");
  EXPECT_EQ(chooseAsNccl("ib,ens", names), "ens3");
  EXPECT_EQ(chooseAsNccl("^lo,eth", names), "ens3");
  EXPECT_EQ(chooseAsNccl("^=lo,eth10", names), "eth1");
  EXPECT_EQ(chooseAsNccl("ib", names), std::nullopt);
}

} // namespace
} // namespace gradplan
