#include "runtime/memory/ledger.h"

#include "passes/knapsack.h"

namespace gradplan {
namespace {

/// This part of the budget is left for small tensors that a meter cannot see.
constexpr int64_t kSlackShare = 256;
constexpr int64_t kStepsBetweenPlans = 16;
constexpr size_t kStepsRemembered = 16;
/// The first call's input may have little to do with the loss, as that of a vision tower.
constexpr double kMostGrowth = 4;

} // namespace

std::shared_ptr<Ledger> Ledger::create(MakeMeter makeMeter) {
  auto ledger = std::make_shared<Ledger>();
  const std::weak_ptr weak = ledger;
  const auto beforeAllocation = [weak] {
    if (const auto self = weak.lock())
      self->makeRoom();
  };
  const auto afterFailure = [weak] {
    const auto self = weak.lock();
    return self && self->letGoOfAll();
  };
  std::unique_ptr<Meter> meter = makeMeter({beforeAllocation, afterFailure});
  const std::scoped_lock lock(ledger->mutex_);
  ledger->meter_ = std::move(meter);
  return ledger;
}

void Ledger::setLimits(int64_t budget, int64_t room) {
  const std::scoped_lock lock(mutex_);
  budget_ = budget;
  room_ = room;
}

Ledger::Ticket Ledger::open(Entry entry) {
  const std::scoped_lock lock(mutex_);
  if (hasReachedBackward_)
    beginStep();
  if (pending_.empty() && meter_)
    meter_->beginStep();
  if (step_.empty()) {
    startLevel_ = inUse() - heldBytes_;
    expectedRise_ = expectedLossRise(entry.inputBytes);
  }
  entry.isExpectedToFit = step_.size() >= plan_.size() || plan_[step_.size()];
  step_.push_back(std::make_shared<Entry>(std::move(entry)));
  return pending_.emplace_back(step_.back());
}

void Ledger::settle(const Ticket& ticket, int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  ticket->bytes = std::max<int64_t>(bytes, 0);
  heldBytes_ += ticket->activations ? ticket->bytes : 0;
}

void Ledger::revoke(const Ticket& ticket, CheckpointReason reason) {
  std::shared_ptr<void> freedLast;
  const std::scoped_lock lock(mutex_);
  ticket->reason = reason;
  freedLast = release(*ticket);
}

std::shared_ptr<void> Ledger::take(const Ticket& ticket) {
  const std::scoped_lock lock(mutex_);
  hasReachedBackward_ |= llvm::is_contained(step_, ticket);
  return close(ticket);
}

void Ledger::abandon(const Ticket& ticket) {
  std::shared_ptr<void> freedLast;
  const std::scoped_lock lock(mutex_);
  if (llvm::is_contained(pending_, ticket))
    std::erase(step_, ticket);
  freedLast = close(ticket);
}

void Ledger::beginRise() {
  const std::scoped_lock lock(mutex_);
  riseTo_ = riseFrom_ = noteLevel(inUse());
}

Ledger::Rise Ledger::endRise() {
  const std::scoped_lock lock(mutex_);
  const int64_t level = noteLevel(inUse());
  return {riseTo_ - riseFrom_, level - riseFrom_};
}

bool Ledger::couldFit(int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  return noteLevel(inUse()) + bytes <= limit();
}

std::optional<int64_t> Ledger::leastBudget() {
  const std::scoped_lock lock(mutex_);
  if (const int64_t peak = meter_ ? meter_->takePeak() : 0; peak > budget_) {
    highestOverBudget_ = std::max(highestOverBudget_, peak);
    stepsWithinBudget_ = 0;
  }
  return highestOverBudget_ > budget_ ? std::optional(highestOverBudget_) : std::nullopt;
}

std::vector<Ledger::Entry> Ledger::latestStep() {
  const std::scoped_lock lock(mutex_);
  std::vector<Entry> entries;
  for (const Ticket& ticket : hasReachedBackward_ ? step_ : previousStep_)
    entries.push_back({.name = ticket->name, .reason = ticket->reason});
  return entries;
}

// A segment's bytes are an estimate, so the meter is read again after each one.
//
// Activations that go only when the loss needs room leave gaps that are too small for the logits.
// So on a device that is nearly full, no more are held than will fit beside the loss.
void Ledger::makeRoom() {
  while (true) {
    std::shared_ptr<void> freedLast;
    const std::scoped_lock lock(mutex_);
    const int64_t used = inUse();
    noteLevel(used);
    const int64_t atLoss = hasReachedBackward_ ? 0 : startLevel_ + expectedRise_ + heldBytes_;
    Entry* entry = used <= limit() && atLoss <= room_ ? nullptr : nextToLetGo();
    if (!entry)
      return;
    entry->reason = CheckpointReason::NoRoom;
    freedLast = release(*entry);
  }
}

bool Ledger::letGoOfAll() {
  std::vector<std::shared_ptr<void>> freedLast;
  const std::scoped_lock lock(mutex_);
  while (Entry* entry = nextToLetGo()) {
    entry->reason = CheckpointReason::NoRoom;
    freedLast.push_back(release(*entry));
  }
  return !freedLast.empty();
}

int64_t Ledger::noteLevel(int64_t inUse) {
  const int64_t level = inUse - heldBytes_;
  riseTo_ = std::max(riseTo_, level);
  if (!pending_.empty())
    pending_.back()->highest = std::max(pending_.back()->highest, level);
  return level;
}

int64_t Ledger::limit() const {
  return std::min(budget_ - (budget_ / kSlackShare), room_);
}

// Of equals the oldest goes first, since backward needs it last.
Ledger::Entry* Ledger::nextToLetGo() const {
  Entry* next = nullptr;
  for (const Ticket& ticket : pending_) {
    if (ticket->activations && (!next || (next->isExpectedToFit && !ticket->isExpectedToFit)))
      next = ticket.get();
  }
  return next;
}

std::shared_ptr<void> Ledger::release(Entry& entry) {
  heldBytes_ -= entry.activations ? entry.bytes : 0;
  return std::move(entry.activations);
}

std::shared_ptr<void> Ledger::close(const Ticket& ticket) {
  std::erase(pending_, ticket);
  return release(*ticket);
}

void Ledger::beginStep() {
  const bool ranOutOfRoom = llvm::any_of(
      step_, [](const Ticket& ticket) { return ticket->reason == CheckpointReason::NoRoom; });
  if (!step_.empty())
    lossRises_.emplace_back(step_.back()->highest - startLevel_, step_.front()->inputBytes);
  if (lossRises_.size() > kStepsRemembered)
    lossRises_.pop_front();
  if (++stepsWithinBudget_ > kStepsRemembered)
    highestOverBudget_ = 0;
  stepsSincePlan_ += 1;
  if (ranOutOfRoom && (plan_.empty() || stepsSincePlan_ >= kStepsBetweenPlans))
    planFromStep();
  // What that step's backward left behind may never be asked for.
  for (const Ticket& ticket : pending_)
    ticket->isExpectedToFit = false;
  previousStep_ = std::exchange(step_, {});
  hasReachedBackward_ = false;
}

// From the second highest, so that one spike changes nothing.
int64_t Ledger::expectedLossRise(int64_t inputBytes) const {
  if (lossRises_.empty())
    return 0;
  std::vector sorted(lossRises_.begin(), lossRises_.end());
  std::ranges::sort(sorted, std::greater());
  const auto [rise, itsInputBytes] = sorted[sorted.size() > 1 ? 1 : 0];
  const double growth =
      static_cast<double>(inputBytes + 1) / static_cast<double>(itsInputBytes + 1);
  return std::llround(
      std::min(static_cast<double>(rise) * std::min(growth, kMostGrowth), double{kMaxBytes}));
}

void Ledger::planFromStep() {
  std::vector<Candidate> candidates;
  for (const Ticket& ticket : step_) {
    const bool isCandidate = ticket->reason <= CheckpointReason::NoRoom;
    candidates.push_back({.bytes = ticket->bytes,
                          .time = isCandidate ? ticket->time : 0,
                          .room = limit() - ticket->highest});
  }
  plan_ = chooseToKeep(candidates);
  stepsSincePlan_ = 0;
}

} // namespace gradplan
