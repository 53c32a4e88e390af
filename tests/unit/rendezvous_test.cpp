#include "runtime/protocol/messages/rendezvous.h"
#include "tests/unit/support.h"

#include <deque>
#include <random>

namespace gradplan {
namespace {

using Outcome = Rendezvous::Outcome;

/// Delivers each pair's notices in order, and different pairs' in any order.
class Network {
public:
  Network(int size, unsigned seed) : random_(seed) {
    for (int rank = 0; rank < size; ++rank)
      ranks.emplace_back(hopsOf(rank, size), [this, rank](int peer, Rendezvous::Notice notice) {
        inFlight_[{rank, peer}].push_back(notice);
        ++sent;
      });
  }

  /// Runs each rank's action once, in any order and amid the deliveries.
  void run(llvm::function_ref<void(int rank)> act) {
    std::vector<int> order(ranks.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, random_);
    for (const int rank : order) {
      act(rank);
      while (random_() % 2 == 0)
        deliverOne();
    }
    while (!inFlight_.empty())
      deliverOne();
  }

  std::optional<Outcome> outcomeOf(int rank) const {
    return ranks[rank].awaitedPeer() ? std::nullopt : std::optional(ranks[rank].outcome());
  }

  std::vector<Rendezvous> ranks;
  int sent = 0;

private:
  void deliverOne() {
    if (inFlight_.empty())
      return;
    const auto pair = std::next(inFlight_.begin(), static_cast<int>(random_() % inFlight_.size()));
    const auto [from, to] = pair->first;
    const Rendezvous::Notice notice = pair->second.front();
    pair->second.pop_front();
    if (pair->second.empty())
      inFlight_.erase(pair);
    ranks[to].hear(from, notice);
  }

  std::mt19937 random_;
  std::map<std::pair<int, int>, std::deque<Rendezvous::Notice>> inFlight_;
};

enum class Habit : uint8_t { Comes, Passes, Idles };

TEST(Rendezvous, IsMetExactlyWhenNoRankGoesPast) {
  for (unsigned seed = 0; seed < 300; ++seed) {
    const int size = 1 + static_cast<int>(seed % 13);
    Network network(size, seed);
    std::mt19937 random(seed);
    for (Position position = 0; position < 20; position += 2) {
      std::vector<Habit> habits(size);
      for (Habit& habit : habits)
        habit = random() % size == 0 ? static_cast<Habit>(1 + (random() % 2)) : Habit::Comes;
      network.run([&](int rank) {
        Rendezvous& own = network.ranks[rank];
        if (habits[rank] == Habit::Idles)
          own.attendAll(true);
        else
          habits[rank] == Habit::Comes ? own.arrive(position) : own.moveTo(position + 1);
      });
      const bool isMissed = llvm::is_contained(habits, Habit::Passes);
      for (int rank = 0; rank < size; ++rank) {
        if (habits[rank] == Habit::Comes) {
          ASSERT_EQ(network.outcomeOf(rank), isMissed ? Outcome::Missed : Outcome::Met) << seed;
        }
        network.ranks[rank].attendAll(false);
      }
    }
  }
}

TEST(Rendezvous, WaitsForASlowRank) {
  for (int slow = 0; slow < 6; ++slow) {
    Network network(6, slow);
    network.run([&](int rank) {
      rank == slow ? network.ranks[rank].moveTo(7) : network.ranks[rank].arrive(7);
    });
    for (int rank = 0; rank < 6; ++rank)
      EXPECT_EQ(network.ranks[rank].awaitedPeer().has_value(), rank != slow);
    network.run([&](int rank) {
      if (rank == slow)
        network.ranks[rank].arrive(7);
    });
    for (int rank = 0; rank < 6; ++rank)
      EXPECT_EQ(network.outcomeOf(rank), Outcome::Met);
  }
}

TEST(Rendezvous, SendsNothingUnlessSomeRankComes) {
  Network network(8, 0);
  network.run([&](int rank) { network.ranks[rank].moveTo(5); });
  EXPECT_EQ(network.sent, 0);
  network.run([&](int rank) { network.ranks[rank].arrive(5); });
  EXPECT_EQ(network.sent, 8 * 3 * 2);
  network.run([&](int rank) { network.ranks[rank].moveTo(9); });
  EXPECT_EQ(network.sent, 8 * 3 * 2);
}

TEST(Rendezvous, AnyPeerCanSayNo) {
  Network network(8, 0);
  network.run([&](int rank) {
    rank == 0 ? network.ranks[rank].arrive(5) : network.ranks[rank].moveTo(rank == 4 ? 6 : 5);
  });
  EXPECT_EQ(network.outcomeOf(0), Outcome::Missed);
}

TEST(Rendezvous, ARankThatLeavesSaysSoUnasked) {
  Network network(2, 0);
  network.run([&](int rank) {
    if (rank == 1)
      network.ranks[rank].leave();
  });
  network.ranks[0].arrive(3);
  EXPECT_EQ(network.outcomeOf(0), Outcome::Missed);
}

} // namespace
} // namespace gradplan
