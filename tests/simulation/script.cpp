#include "tests/simulation/script.h"

#include "planner/ir/error.h"
#include "planner/ir/text/schedule_text.h"

namespace gradplan::simulation {
namespace {

using Events = std::vector<Event>;

bool isCollective(const Event& event) {
  return !event.parameter;
}

class Writer {
public:
  explicit Writer(Dice& dice) : dice_(dice) {}

  Script write() {
    script_.ranks = static_cast<int>(2 + dice_.below(dice_.oneIn(64) ? 63 : 3));
    script_.isDeterministic = dice_.oneIn(8);
    const bool settles = dice_.oneIn(8);
    script_.hasMishaps = !settles && dice_.oneIn(4);
    script_.hasBudgets = dice_.oneIn(4);
    do
      wrap(/*hasPlan=*/settles || !dice_.oneIn(4));
    while (live_.size() < 3 && dice_.oneIn(3));
    if (settles)
      settle();
    else if (dice_.oneIn(24))
      cycle();
    for (uint32_t steps = 1 + dice_.below(6); steps > 0; --steps)
      addAnyStep();
    if (dice_.oneIn(4))
      dice_.oneIn(2) ? loseRank() : throwOnOneRank();
    return std::move(script_);
  }

private:
  void addAnyStep() {
    const uint32_t kind = dice_.below(16);
    if (kind == 0)
      wrap(dice_.oneIn(2));
    else if (kind == 1)
      drop();
    else if (kind <= 3)
      backward(kind == 2 ? Pass::Feed::NoSyncForward : Pass::Feed::InnerModule);
    else if (kind == 4)
      lonePass();
    else if (kind == 5)
      throwOnAllRanks();
    else if (kind == 6)
      addInCallbacks();
    else if (kind <= 8)
      join();
    else
      backward(Pass::Feed::SyncingForward);
  }

  void wrap(bool hasPlan) {
    const size_t index = script_.wrappers.size();
    const uint32_t collectives = dice_.oneIn(2) ? 0 : dice_.below(4);
    Wrapper wrapper{.job = randomGraph(dice_, 1 + dice_.below(8), collectives),
                    .bucketCapBytes = 4000 + dice_.below(30'000),
                    .hasCommHook = dice_.oneIn(16)};
    if (hasPlan)
      wrapper.plan = print(randomPlan(dice_, wrapper.job, collectives));
    walk(wrapper.job.backward, [&](const Op& op, Place) {
      if (const auto* accumulate = op.as<Accumulate>())
        usual_.push_back({index, accumulate->parameter});
      else if (op.as<Collective>())
        usual_.emplace_back();
    });
    script_.wrappers.push_back(std::move(wrapper));
    live_.push_back(index);
    script_.steps.push_back({.kind = Step::Kind::Wrap, .wrapper = index});
  }

  void drop() {
    if (live_.size() == 1)
      return;
    const size_t index = live_[dice_.below(live_.size())];
    std::erase(live_, index);
    std::erase_if(usual_, [&](Event event) { return event.parameter && event.wrapper == index; });
    script_.steps.push_back({.kind = Step::Kind::Drop, .wrapper = index});
  }

  Event anyContribution() {
    const size_t wrapper = live_[dice_.below(live_.size())];
    return {wrapper, dice_.below(script_.wrappers[wrapper].job.parameters.size())};
  }

  /// All that ranks must share is how many collectives the model issues.
  Events deviate(Events events) {
    for (uint32_t changes = dice_.oneIn(2) ? 0 : dice_.below(5); changes > 0; --changes) {
      const Event any = anyContribution();
      if (dice_.oneIn(12))
        dice_.shuffle(events);
      else if (dice_.oneIn(8))
        std::erase_if(events, [&](Event e) { return e.parameter && e.wrapper == any.wrapper; });
      else if (dice_.oneIn(3))
        std::erase_if(events, [&](Event e) { return e.parameter && dice_.oneIn(4); });
      else if (dice_.oneIn(2) && !events.empty())
        std::swap(events[dice_.below(events.size())], events.back());
      else
        events.insert(events.begin() + dice_.below(events.size() + 1), any);
    }
    if (llvm::all_of(events, isCollective))
      events.push_back(anyContribution());
    return events;
  }

  Events withoutCollectives() const {
    Events events = usual_;
    std::erase_if(events, isCollective);
    return events;
  }

  Step& add(Step::Kind kind) {
    return script_.steps.emplace_back(Step{.kind = kind,
                                           .passes = std::vector<std::vector<Pass>>(script_.ranks),
                                           .zeroesGradients = !dice_.oneIn(3)});
  }

  Step& backward(Pass::Feed feed) {
    if (dice_.oneIn(8))
      usual_.insert(usual_.begin() + dice_.below(usual_.size() + 1), Event());
    Step& step = add(Step::Kind::Backward);
    for (std::vector<Pass>& passes : step.passes)
      passes.push_back({feed, deviate(usual_)});
    return step;
  }

  Step& sameOnAllRanks(const Events& events) {
    Step& step = add(Step::Kind::Backward);
    step.zeroesGradients = true;
    step.passes.assign(script_.ranks, {Pass{.events = events}});
    return step;
  }

  /// Three rounds leave a wrong plan, the fourth gives a new one, and five more are timed.
  void settle() {
    const Events events = deviate(usual_);
    for (int round = 0; round < 10; ++round)
      sameOnAllRanks(events).isSteady = true;
  }

  void cycle() {
    const std::array phases{deviate(usual_), deviate(withoutCollectives())};
    for (size_t round = 0; round < 17; ++round)
      sameOnAllRanks(phases[round % 2]);
  }

  /// Some ranks run it. What comes next shows them that the others will not.
  void lonePass() {
    Step& step = add(Step::Kind::Backward);
    const size_t absent = dice_.below(script_.ranks);
    for (size_t rank = 0; rank < step.passes.size(); ++rank) {
      if (rank != absent && !dice_.oneIn(3))
        step.passes[rank].push_back({Pass::Feed::InnerModule, deviate(withoutCollectives())});
    }
    dice_.oneIn(2) ? add(Step::Kind::Barrier) : backward(Pass::Feed::SyncingForward);
  }

  /// Ends the pass somewhere after this many of the model's collectives, and before the next.
  void cutShort(Pass& pass, size_t collectives, Pass::End end) {
    auto first = pass.events.begin();
    for (; collectives > 0; --collectives)
      first = std::find_if(first, pass.events.end(), isCollective) + 1;
    const auto last = std::find_if(first, pass.events.end(), isCollective);
    pass.events.erase(first + dice_.below(last - first + 1), pass.events.end());
    pass.end = end;
  }

  size_t usualCollectives() const { return llvm::count_if(usual_, isCollective); }

  void throwOnAllRanks() {
    Step& step = backward(Pass::Feed::SyncingForward);
    const size_t collectives = dice_.below(usualCollectives() + 1);
    for (std::vector<Pass>& passes : step.passes)
      cutShort(passes.front(), collectives, Pass::End::Throws);
  }

  void throwOnOneRank() {
    Step& step = backward(Pass::Feed::SyncingForward);
    const size_t rank = dice_.below(script_.ranks);
    cutShort(step.passes[rank].front(), usualCollectives(), Pass::End::Throws);
    script_.error = compose("backward threw on rank {0}, but not on all", rank);
  }

  void loseRank() {
    Step& step = backward(Pass::Feed::SyncingForward);
    const size_t rank = dice_.below(script_.ranks);
    cutShort(step.passes[rank].front(), dice_.below(usualCollectives() + 1), Pass::End::Dies);
    script_.error = compose("lost contact with rank {0},", rank);
  }

  void addInCallbacks() {
    for (std::vector<Pass>& passes : backward(Pass::Feed::SyncingForward).passes) {
      Pass& pass = passes.front();
      llvm::copy_if(pass.events, std::back_inserter(pass.inCallbacks),
                    [&](const Event& event) { return event.parameter && dice_.oneIn(6); });
    }
  }

  void join() {
    Step& step = add(Step::Kind::Join);
    step.countsIdleRanks = dice_.oneIn(2);
    const Pass::Feed feed = dice_.oneIn(4) ? Pass::Feed::InnerModule : Pass::Feed::SyncingForward;
    for (std::vector<Pass>& passes : step.passes) {
      for (uint32_t batches = dice_.below(4); batches > 0; --batches)
        passes.push_back({feed, deviate(withoutCollectives())});
    }
  }

  Dice& dice_;
  Script script_;
  std::vector<size_t> live_;
  Events usual_;
};

} // namespace

Script randomScript(Dice& dice) {
  return Writer(dice).write();
}

} // namespace gradplan::simulation
