// Each rank trains twice: with sharded state, and alone with the whole of it. The two must agree,
// whatever the ranks skip, change or load, and whenever one of them reads the state.

#include "planner/ir/error.h"
#include "runtime/protocol/memory/state_shards.h"
#include "tests/simulation/trainer.h"

#include <gmock/gmock.h>

namespace gradplan::simulation {
namespace {

enum class Fault : uint8_t {
  None,
  Skips,
  OtherRate,
  LocalGradient,
  Loads,
  OwnOptimizer,
  Dies,
  Ends
};

struct Job {
  explicit Job(Dice& dice)
      : ranks(static_cast<int>(2 + dice.below(dice.oneIn(16) ? 20 : 3))),
        parameters(randomGraph(dice, 1 + dice.below(12), 0).parameters), steps(1 + dice.below(6)),
        fault(static_cast<Fault>(dice.below(8))), faultyStep(dice.below(steps)),
        faultyRank(static_cast<int>(dice.below(ranks))), gradientSeed(dice.below(1000)),
        published(ranks), hasExited(ranks) {}

  int ranks;
  std::vector<Parameter> parameters;
  uint32_t steps;
  Fault fault;
  uint32_t faultyStep;
  int faultyRank;
  uint64_t gradientSeed;
  /// What each rank answers to a read.
  std::vector<Numbers> published;
  std::vector<bool> hasExited;
};

struct Momentum {
  explicit Momentum(size_t size) : weights(size), state(size) {}

  void step(ParameterId id, double gradient, double rate) {
    state[id] = (state[id] / 2) + gradient;
    weights[id] -= rate * state[id];
  }

  Numbers weights;
  Numbers state;
};

class Rank final : public Host {
public:
  Rank(Job& job, Dice& dice, Fibers& fibers, Network& network, int rank, Coverage& coverage)
      : job_(job), dice_(dice), fibers_(fibers), rank_(rank), coverage_(coverage),
        session_(std::make_unique<FakeTransport>(network, rank, 1), *this),
        shards_(job.parameters, ShardReason::NoRoom), ours_(job.parameters.size()), alone_(ours_) {}

  /// Returns whether the process lives to its end.
  bool train() {
    for (uint32_t step = 0; step < job_.steps; ++step) {
      const Fault fault =
          step == job_.faultyStep && rank_ == job_.faultyRank ? job_.fault : Fault::None;
      if (fault == Fault::Ends)
        break;
      collective(Exchange::Kind::Model, {0}); // The round.
      if (fault == Fault::Dies)
        return false;
      if (fault == Fault::OwnOptimizer &&
          !StateShards(job_.parameters, ShardReason::NoRoom).beginStep(session_, {.optimizer = 1}))
        throw std::logic_error("an optimizer that one rank has is sharded");
      if (fault != Fault::Skips)
        takeStep(step, fault);
      fibers_.mayYield();
      if (dice_.oneIn(2) && read() != alone_.state)
        throw std::logic_error("a read gets another state");
      if (ours_.weights != alone_.weights)
        throw std::logic_error("the weights differ");
    }
    session_.meetFor(Meeting::Exit);
    return true;
  }

private:
  void warn(const std::string& /*message*/) const override {}
  bool isDeterministic() const override { return false; }
  std::string describe(const std::exception& error) const override { return error.what(); }
  bool isOutOfMemory(const std::exception& /*error*/) const override { return false; }

  const Numbers& collective(Exchange::Kind kind, const Numbers& numbers) {
    const auto& transport = dynamic_cast<const FakeTransport&>(session_.transport());
    session_.passCollective();
    return transport.await(transport.sum({kind, 0}, numbers));
  }

  Numbers read() {
    Numbers state = ours_.state;
    for (ParameterId id = 0; id < state.size() && !isWhole_; ++id) {
      const int owner = shards_.ownerOf(id).value_or(rank_);
      fibers_.mayYield();
      if (owner != rank_ && job_.hasExited[owner])
        throw LostContact("a connection has closed");
      state[id] = owner == rank_ ? state[id] : job_.published[owner][id];
    }
    return state;
  }

  void takeStep(uint32_t step, Fault fault) {
    StepVote vote{.settings = fault == Fault::OtherRate ? 2U : 1U,
                  .isAveraged = fault != Fault::LocalGradient,
                  .hasLoaded = fault == Fault::Loads};
    Dice shared(job_.gradientSeed + step);
    Numbers gradients;
    for (ParameterId id = 0; id < job_.parameters.size(); ++id) {
      gradients.push_back(shared.below(1000) + (vote.isAveraged ? 0 : 1));
      if (!shared.oneIn(4))
        vote.stepped.push_back(id);
    }
    if (vote.hasLoaded)
      ours_.state = alone_.state = gradients;
    if (!isWhole_ && shards_.beginStep(session_, vote)) {
      ours_.state = vote.hasLoaded ? ours_.state : read();
      isWhole_ = true;
      coverage_["made whole"] += shards_.hasStepped();
    }
    for (const ParameterId id : vote.stepped) {
      fibers_.mayYield();
      alone_.step(id, gradients[id], static_cast<double>(vote.settings));
      if (isWhole_ || shards_.ownerOf(id) == rank_)
        ours_.step(id, gradients[id], static_cast<double>(vote.settings));
    }
    if (isWhole_)
      return;
    coverage_["sharded steps"] += 1;
    job_.published[rank_] = ours_.state;
    for (const auto& [owner, ids] : shards_.due()) {
      Numbers sent;
      for (const ParameterId id : ids)
        sent.push_back(std::cmp_equal(owner, rank_) ? ours_.weights[id] : 0);
      for (const auto& [id, weight] : llvm::zip(ids, collective(Exchange::Kind::Broadcast, sent)))
        ours_.weights[id] = weight;
    }
  }

  Job& job_;
  Dice& dice_;
  Fibers& fibers_;
  int rank_;
  Coverage& coverage_;
  Session session_;
  StateShards shards_;
  Momentum ours_;
  Momentum alone_;
  bool isWhole_ = false;
};

std::string simulateSharding(uint64_t seed, Coverage& coverage) {
  Dice dice(seed);
  Job job(dice);
  Fibers fibers(dice);
  Network network(fibers, job.ranks);
  std::string wrong;
  const bool haveEnded = fibers.run(job.ranks, [&](int rank) {
    bool hasLived = false;
    try {
      hasLived = Rank(job, dice, fibers, network, rank, coverage).train();
    } catch (const LostContact& error) {
      coverage["lost ranks"] += 1;
      if (job.fault < Fault::Dies)
        wrong = error.what();
    } catch (const std::logic_error& error) {
      wrong = compose("rank {0}: {1}", rank, error.what());
    }
    job.hasExited[rank] = true;
    network.leave(rank, !hasLived);
  });
  if (!haveEnded)
    return "deadlock";
  return wrong.empty() ? network.fault() : wrong;
}

TEST(Sharding, GivesEachRankWhatItWouldHaveHadAloneAndNeverDeadlocks) {
  const char* seeds = std::getenv("SEEDS");
  Coverage coverage;
  for (uint64_t seed = 0, end = seeds ? std::stoull(seeds) + 100 : 5000; seed < end; ++seed)
    ASSERT_EQ(simulateSharding(seed, coverage), "") << "Seed " << seed;
  for (const char* kind : {"sharded steps", "made whole", "lost ranks"})
    EXPECT_GT(coverage[kind], 0) << kind;
}

TEST(Sharding, RoutesEachRequestOverPeersAlone) {
  for (int size = 2; size < 40; ++size) {
    for (int pair = 0; pair < size * size; ++pair) {
      const int target = pair % size;
      for (int rank = pair / size, hops = 0; rank != target; ++hops) {
        const int next = nextHop(rank, target, size);
        ASSERT_THAT(hopsOf(rank, size), testing::Contains(testing::Field(&Hop::peer, next)));
        ASSERT_LT(hops, 7);
        rank = next;
      }
    }
  }
}

} // namespace
} // namespace gradplan::simulation
