// Ranks take turns at random. Each collective is matched with the one at the same place in every
// other rank's order, as NCCL would match them whatever their communicators, and a rank that waits
// for one stands still until all have issued it. Contributions are random numbers, so a sum shows
// whether each was counted once.

#include "tests/unit/simulation.h"

#include "planner/ir/error.h"
#include "runtime/protocol/roll_call.h"
#include "runtime/protocol/round.h"
#include "tests/unit/random_job.h"

#include <deque>

namespace gradplan {
namespace {

/// A contribution to a wrapper's parameter, or else one of the model's collectives.
struct Event {
  size_t wrapper = 0;
  std::optional<ParameterId> parameter;
};

using Values = std::vector<uint64_t>;

struct Exchange {
  enum class Kind : uint8_t { RollCall, Bucket, Model, Status, Repair };
  using Name = std::tuple<Kind, size_t, size_t>;

  Name name;
  Values values;
  size_t arrivals = 0;
};

class Network {
public:
  explicit Network(size_t ranks) : issued_(ranks) {}

  const Exchange& issue(size_t rank, Exchange::Name name, const Values& values = {}) {
    const size_t place = issued_[rank]++;
    if (place == order_.size())
      order_.push_back({name, Values(values.size())});
    Exchange& exchange = order_[place];
    if (exchange.name != name || exchange.values.size() != values.size())
      throw std::runtime_error(compose("rank {0} is out of order at collective {1}", rank, place));
    for (auto&& [into, value] : llvm::zip(exchange.values, values)) {
      if (std::get<0>(name) == Exchange::Kind::RollCall)
        into = std::max(into, value);
      else
        into = std::get<0>(name) == Exchange::Kind::Status ? into | value : into + value;
    }
    exchange.arrivals += 1;
    return exchange;
  }

  bool isDone(const Exchange* exchange) const {
    return !exchange || exchange->arrivals == issued_.size();
  }

private:
  std::vector<size_t> issued_;
  std::deque<Exchange> order_;
};

/// What the runtime keeps of one wrapper on one rank.
struct Replica {
  const Schedule* plan;
  Progress progress;
  Values gradients;
  /// Where each gradient's sum over the ranks is, or will be.
  std::vector<const uint64_t*> sums;
};

/// Does with the protocol what `Session` does, for one round.
class Rank {
public:
  Rank(size_t rank, size_t ranks, Network& network, std::vector<Replica>& replicas,
       std::deque<Event> events, Dice& dice)
      : rank_(rank), network_(network), replicas_(replicas), events_(std::move(events)),
        rollCall_(attendance(dice)), status_(1, static_cast<int>(ranks), sizes()) {
    for (Replica& replica : replicas_) {
      replica.progress.beginRound();
      replica.gradients.assign(replica.plan->parameters.size(), 0);
      replica.sums.assign(replica.plan->parameters.size(), nullptr);
    }
    called_ = &issue(Exchange::Kind::RollCall, rollCall_.bytes());
  }

  bool isDone() const { return hasRepaired_ && network_.isDone(awaited_); }

  /// Returns false if it must wait for other ranks.
  bool step(Dice& dice) {
    if (hasRepaired_ || !network_.isDone(awaited_))
      return false;
    if (!round_ && network_.isDone(called_) && dice.oneIn(2))
      open();
    if (!events_.empty() && events_.front().parameter)
      contribute(dice);
    else if (!round_)
      return network_.isDone(called_);
    else if (!events_.empty())
      yieldToModel(dice);
    else if (!merged_)
      close();
    else
      repair();
    return true;
  }

private:
  std::vector<RollCall::Entry> attendance(Dice& dice) const {
    std::vector<RollCall::Entry> entries(replicas_.size());
    for (const Event& event : events_) {
      if (event.parameter)
        entries[event.wrapper] = {.syncs = true, .lastForward = dice.below(4)};
    }
    return entries;
  }

  std::vector<size_t> sizes() const {
    std::vector<size_t> parameters;
    parameters.reserve(replicas_.size());
    for (const Replica& replica : replicas_)
      parameters.push_back(replica.plan->parameters.size());
    return parameters;
  }

  const Exchange& issue(Exchange::Kind kind, llvm::ArrayRef<uint8_t> bytes) {
    return network_.issue(rank_, {kind, 0, 0}, {bytes.begin(), bytes.end()});
  }

  void open() {
    std::ranges::copy(called_->values, rollCall_.bytes().begin());
    order_ = rollCall_.launchOrder();
    std::vector<Progress*> progress;
    for (const size_t wrapper : order_)
      progress.push_back(&replicas_[wrapper].progress);
    round_.emplace(progress);
  }

  void send(Exchange::Name name, Replica& replica, llvm::ArrayRef<ParameterId> ids) {
    Values values;
    for (const ParameterId id : ids)
      values.push_back(replica.gradients[id]);
    const Exchange& exchange = network_.issue(rank_, name, values);
    for (size_t i = 0; i < ids.size(); ++i)
      replica.sums[ids[i]] = &exchange.values[i];
    latest_ = &exchange;
  }

  void launch(void (Round::*step)(Round::Launch)) {
    if (round_)
      (*round_.*step)([&](size_t position, size_t bucket) {
        Replica& replica = replicas_[order_[position]];
        send({Exchange::Kind::Bucket, order_[position], bucket}, replica,
             replica.plan->buckets[bucket].parameters);
      });
  }

  void contribute(Dice& dice) {
    const auto [wrapper, parameter] = events_.front();
    events_.pop_front();
    replicas_[wrapper].gradients[parameter.value_or(0)] += 1 + dice.below(UINT32_MAX);
    replicas_[wrapper].progress.contribute(parameter.value_or(0));
    if (round_ && round_->canAdvance())
      launch(&Round::advance);
  }

  void yieldToModel(Dice& dice) {
    events_.pop_front();
    launch(&Round::yieldToModel);
    const Exchange& exchange = issue(Exchange::Kind::Model, {});
    awaited_ = dice.oneIn(4) ? nullptr : &exchange;
  }

  void close() {
    launch(&Round::finish);
    for (size_t wrapper = 0; wrapper < replicas_.size(); ++wrapper) {
      const Replica& replica = replicas_[wrapper];
      Report report;
      for (ParameterId id = 0; id < replica.gradients.size(); ++id)
        report.gradients.push_back((replica.gradients[id] != 0 ? kDense | kChanged : 0) |
                                   (replica.progress.isLate(id) ? kLate : 0));
      status_.write(wrapper, report);
    }
    awaited_ = merged_ = &issue(Exchange::Kind::Status, status_.bytes());
  }

  void repair() {
    std::ranges::copy(merged_->values, status_.bytes().begin());
    for (size_t wrapper = 0; wrapper < replicas_.size(); ++wrapper) {
      Replica& replica = replicas_[wrapper];
      const Report report = status_.read(wrapper);
      for (ParameterId id = 0; id < report.gradients.size(); ++id) {
        const Route route = chooseRoute(report.gradients[id], replica.progress.wasLaunched(id));
        if (route == Route::Repair)
          send({Exchange::Kind::Repair, wrapper, id}, replica, id);
        else if (route == Route::Untouched)
          replica.sums[id] = &replica.gradients[id];
      }
    }
    awaited_ = latest_;
    hasRepaired_ = true;
  }

  size_t rank_;
  Network& network_;
  std::vector<Replica>& replicas_;
  std::deque<Event> events_;
  RollCall rollCall_;
  Status status_;
  llvm::SmallVector<size_t> order_;
  std::optional<Round> round_;
  const Exchange* called_ = nullptr;
  const Exchange* merged_ = nullptr;
  const Exchange* latest_ = nullptr;
  const Exchange* awaited_ = nullptr;
  bool hasRepaired_ = false;
};

/// All that ranks must share is how many collectives the model issues.
std::deque<Event> deviate(Dice& dice, std::vector<Event> events, llvm::ArrayRef<Schedule> plans) {
  for (uint32_t changes = dice.oneIn(2) ? 0 : dice.below(5); changes > 0; --changes) {
    const size_t wrapper = dice.below(plans.size());
    const auto anywhere = [&] { return events.begin() + dice.below(events.size() + 1); };
    if (dice.oneIn(12))
      dice.shuffle(events);
    else if (dice.oneIn(8))
      std::erase_if(events,
                    [&](Event event) { return event.parameter && event.wrapper == wrapper; });
    else if (dice.oneIn(3))
      std::erase_if(events, [&](Event event) { return event.parameter && dice.oneIn(4); });
    else if (dice.oneIn(2) && !events.empty())
      std::swap(events[dice.below(events.size())], events.back());
    else
      events.insert(anywhere(), {wrapper, dice.below(plans[wrapper].parameters.size())});
  }
  return {events.begin(), events.end()};
}

void runToEnd(Dice& dice, std::deque<Rank>& ranks) {
  while (!llvm::all_of(ranks, std::mem_fn(&Rank::isDone))) {
    bool hasMoved = false;
    const size_t first = dice.below(ranks.size());
    for (size_t i = 0; i < ranks.size() && !hasMoved; ++i) {
      Rank& rank = ranks[(first + i) % ranks.size()];
      for (uint32_t burst = 1 + dice.below(8); burst > 0 && rank.step(dice); --burst)
        hasMoved = true;
    }
    if (!hasMoved)
      throw std::runtime_error("deadlock");
  }
}

void checkSums(llvm::ArrayRef<std::vector<Replica>> ranks) {
  for (size_t wrapper = 0; wrapper < ranks[0].size(); ++wrapper) {
    for (size_t id = 0; id < ranks[0][wrapper].gradients.size(); ++id) {
      uint64_t total = 0;
      for (const auto& rank : ranks)
        total += rank[wrapper].gradients[id];
      if (llvm::any_of(ranks, [&](const auto& rank) { return *rank[wrapper].sums[id] != total; }))
        throw std::runtime_error(compose("p{0} of wrapper {1} is miscounted", id, wrapper));
    }
  }
}

void play(Dice dice) {
  std::vector<Schedule> plans;
  std::vector<Event> usual;
  for (size_t wrapper = 0, count = 1 + dice.below(3); wrapper < count; ++wrapper) {
    const uint32_t collectives = dice.oneIn(2) ? 0 : dice.below(4);
    const Graph graph = randomGraph(dice, 1 + dice.below(10), collectives);
    plans.push_back(randomPlan(dice, graph, collectives));
    walk(graph.backward, [&](const Op& op, Place) {
      if (const auto* accumulate = op.as<Accumulate>())
        usual.push_back({wrapper, accumulate->parameter});
      else if (op.as<Collective>())
        usual.emplace_back();
    });
  }

  std::vector<std::vector<Replica>> replicas(2 + dice.below(dice.oneIn(10) ? 63 : 4));
  for (std::vector<Replica>& ofRank : replicas) {
    for (const Schedule& plan : plans)
      ofRank.emplace_back(Replica{&plan, Progress(plan.parameters.size())}).progress.follow(plan);
  }
  for (int round = 0; round < 3; ++round) {
    if (dice.oneIn(8))
      usual.insert(usual.begin() + dice.below(usual.size() + 1), Event());
    Network network(replicas.size());
    std::deque<Rank> ranks;
    for (size_t rank = 0; rank < replicas.size(); ++rank)
      ranks.emplace_back(rank, replicas.size(), network, replicas[rank],
                         deviate(dice, usual, plans), dice);
    runToEnd(dice, ranks);
    checkSums(replicas);
  }
}

} // namespace

std::string simulate(uint64_t seed) {
  try {
    play(Dice(seed));
    return "";
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

} // namespace gradplan
