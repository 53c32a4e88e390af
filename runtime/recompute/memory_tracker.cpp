#include "runtime/recompute/memory_tracker.h"

#include <llvm/ADT/ScopeExit.h>

#include <cmath>

namespace gradplan {
namespace {

constexpr size_t kStepsRemembered = 16;
/// The first call's input may have little to do with the loss, as that of a vision tower.
constexpr double kMostGrowth = 4;

} // namespace

void MemoryTracker::setLimits(int64_t budget, int64_t room) {
  const std::scoped_lock lock(mutex_);
  budget_ = budget;
  room_ = room;
}

// The first step keeps nothing that it can replay, since nothing is known yet of its loss.
MemoryTracker::SegmentId MemoryTracker::add(RecordedSegment segment) {
  using Policy = RecordedSegment::Policy;
  const Policy policy = segment.policy;
  const int64_t inputBytes = segment.inputBytes;
  Values freed;
  const std::scoped_lock lock(mutex_);
  setInBackward(std::nullopt, freed);
  const SegmentId id = nextId_++;
  heldBytes_ +=
      segments_.emplace(id, SavedValues(std::move(segment))).first->second.values.heldBytes();
  if (hasReachedBackward_ || step_.empty())
    beginStep(inputBytes);
  step_[id];
  lossLevel_ = 0;

  const bool keepsNothing = policy >= Policy::KeepNothing || !meter_;
  const bool evictsNow = keepsNothing || isFirstStep_ || policy != Policy::KeepWhatFits;
  change(id, [&](Segment& added) {
    while (const Eviction* next = evictsNow ? added.values.nextEviction() : nullptr) {
      if (next->isRerun() && !keepsNothing)
        break;
      added.values.evict(freed);
      if (isFirstStep_ && !keepsNothing)
        added.reason = CheckpointReason::FirstStep;
    }
    if (policy == Policy::AlwaysRerun)
      added.reason = CheckpointReason::Collectives;
  });
  return id;
}

Data MemoryTracker::find(SegmentId segment, ValueId value) {
  const std::scoped_lock lock(mutex_);
  return segments_.at(segment).values.find(value);
}

Data MemoryTracker::fetch(SegmentId segment, ValueId value, bool isLastBackward) {
  SavedValues::Restore restore;
  Microseconds timedEstimate = 0;
  {
    Values freed;
    const std::scoped_lock lock(mutex_);
    Segment& fetched = segments_.at(segment);
    if (const Data& data = fetched.values.find(value);
        fetched.values.isFinal() || (data && inBackward_ == segment && !isLastBackward))
      return data;
    setInBackward(segment, freed);
    change(segment, [&](Segment& self) {
      self.restores += 1;
      restore = self.values.beginRestore(value, freed);
      // What it has kept lies beside all of the replay's temporaries, also the earlier ones.
      if (self.values.choice().reason == CheckpointReason::Partly &&
          inUse() - heldBytes_ + restore.peakBytes() > budget_) {
        self.values.evictReplayable(freed);
        restore = self.values.beginRestore(value, freed);
      }
    });
    if (const auto choice = step_.find(segment);
        !std::exchange(fetched.hasReachedBackward, true) && choice != step_.end()) {
      choice->second = fetched.values.choice();
      choice->second->reason = fetched.reason.value_or(choice->second->reason);
      totals_.steps += std::exchange(hasReachedBackward_, true) ? 0 : 1;
      const Microseconds replayed = restore.estimate(/*ifNothingKept=*/false);
      const Microseconds whole = restore.estimate(/*ifNothingKept=*/true);
      totals_.replayed += replayed;
      totals_.ifNothingKept += whole;
      timedEstimate = timeReplay && replayed == whole && !restore.isRerun ? whole : 0;
    }
  }
  bool hasRun = false;
  const auto finish = llvm::make_scope_exit([&] {
    Values freed;
    const std::scoped_lock lock(mutex_);
    change(segment, [&](Segment& self) {
      self.restores -= 1;
      if (hasRun && !self.values.isFinal())
        self.values.endRestore(restore, isLastBackward, freed);
    });
  });
  if (timedEstimate > 0)
    timeReplay(timedEstimate, [&] { restore.run(); });
  else
    restore.run();
  hasRun = true;
  return restore.values[value];
}

void MemoryTracker::endBackward() {
  Values freed;
  const std::scoped_lock lock(mutex_);
  setInBackward(std::nullopt, freed);
}

void MemoryTracker::release(SegmentId segment, ValueId value) {
  Values freed;
  const std::scoped_lock lock(mutex_);
  SavedValues& values = segments_.at(segment).values;
  heldBytes_ -= values.heldBytes();
  values.release(value, freed);
  heldBytes_ += values.heldBytes();
}

void MemoryTracker::remove(SegmentId segment) {
  decltype(segments_)::node_type freed;
  const std::scoped_lock lock(mutex_);
  freed = segments_.extract(segment);
  heldBytes_ -= freed.mapped().values.heldBytes();
  if (const std::optional<double> price = freed.mapped().price)
    queue_.erase({*price, segment});
  unqueued_.erase(segment);
  if (inBackward_ == segment)
    inBackward_.reset();
  if (!freed.mapped().hasReachedBackward)
    step_.erase(segment);
}

bool MemoryTracker::isBetweenSteps() {
  const std::scoped_lock lock(mutex_);
  return hasReachedBackward_;
}

MemoryTracker::Status MemoryTracker::status() {
  const std::scoped_lock lock(mutex_);
  const bool isInFirstStep = isFirstStep_ && !hasReachedBackward_;
  return {inUse() - heldBytes_, lossLevel_, std::min(usablePartOf(budget_), room_), isInFirstStep,
          isInFirstStep && !lossGrowths_.empty()};
}

void MemoryTracker::expectAtLoss(int64_t level) {
  const std::scoped_lock lock(mutex_);
  nextLossLevel_ = std::max(nextLossLevel_, level);
}

void MemoryTracker::notePeak() {
  const int64_t peak = peak_.exchange(0);
  reading_.peak = std::max(reading_.peak, peak);
  totals_.peak = std::max(totals_.peak, peak);
  if (peak > budget_ || isFirstStep_)
    reading_.unavoidable = std::max(reading_.unavoidable, peak);
  if (peak > budget_) {
    totals_.hasExceededBudget = true;
    highestOverBudget_ = std::max(highestOverBudget_, peak);
    stepsWithinBudget_ = 0;
  }
}

std::optional<int64_t> MemoryTracker::leastBudget() {
  const std::scoped_lock lock(mutex_);
  notePeak();
  return highestOverBudget_ > budget_ ? std::optional(highestOverBudget_) : std::nullopt;
}

MemoryReading MemoryTracker::read() {
  const std::scoped_lock lock(mutex_);
  notePeak();
  awaitsReading_ = false;
  reading_.budget = budget_;
  reading_.level = inUse() - heldBytes_;
  return std::exchange(reading_, {});
}

MemoryTracker::Totals MemoryTracker::totals() {
  const std::scoped_lock lock(mutex_);
  notePeak();
  return totals_;
}

std::vector<NamedChoice> MemoryTracker::latestStep() {
  const std::scoped_lock lock(mutex_);
  return hasReachedBackward_ ? settledChoices() : previousStep_;
}

std::vector<NamedChoice> MemoryTracker::settledChoices() const {
  std::vector<NamedChoice> choices;
  for (const std::optional<NamedChoice>& choice : llvm::make_second_range(step_)) {
    if (choice)
      choices.push_back(*choice);
  }
  return choices;
}

void MemoryTracker::change(SegmentId id, llvm::function_ref<void(Segment&)> apply) {
  Segment& segment = segments_.at(id);
  if (const std::optional<double> price = std::exchange(segment.price, std::nullopt))
    queue_.erase({*price, id});
  heldBytes_ -= segment.values.heldBytes();
  apply(segment);
  heldBytes_ += segment.values.heldBytes();
  unqueued_.insert(id);
}

void MemoryTracker::setInBackward(std::optional<SegmentId> id, Values& freed) {
  if (const std::optional<SegmentId> earlier = std::exchange(inBackward_, id);
      earlier && earlier != id)
    change(*earlier, [&](Segment& segment) { segment.values.evictNested(freed); });
}

// Evicting frees nothing while the script holds the tensor, so the meter is read again each time.
//
// Values that go only when the loss needs room leave gaps that are too small for the logits. So on
// a device that is nearly full, no more are held than will fit beside the loss.
bool MemoryTracker::makeRoom() {
  while (true) {
    Values freed;
    const std::scoped_lock lock(mutex_);
    const int64_t used = inUse();
    if (!hasReachedBackward_)
      lossLevel_ = std::max(lossLevel_, used - heldBytes_);
    const int64_t atLoss = hasReachedBackward_ ? 0 : startLevel_ + expectedGrowth_ + heldBytes_;
    const bool fits = used <= std::min(usablePartOf(budget_), room_);
    if ((fits && atLoss <= room_) || !evictCheapest(freed))
      return fits;
  }
}

bool MemoryTracker::evictAll() {
  Values freed;
  const std::scoped_lock lock(mutex_);
  while (evictCheapest(freed)) {
  }
  return !freed.empty();
}

bool MemoryTracker::evictCheapest(Values& freed) {
  for (const SegmentId id : std::exchange(unqueued_, {})) {
    Segment& segment = segments_.at(id);
    const bool isBusy = segment.restores > 0 || inBackward_ == id;
    if (const Eviction* next = isBusy ? nullptr : segment.values.nextEviction())
      queue_.emplace(segment.price.emplace(priceOf(*next)), id);
  }
  if (queue_.empty())
    return false;
  change(queue_.begin()->second, [&](Segment& segment) {
    segment.values.evict(freed);
    segment.reason.reset();
  });
  return true;
}

void MemoryTracker::beginStep(int64_t inputBytes) {
  if (std::exchange(hasReachedBackward_, false)) {
    lossGrowths_.emplace_back(std::max(lossLevel_, std::exchange(nextLossLevel_, 0)) - startLevel_,
                              inputBytes_);
    if (lossGrowths_.size() > kStepsRemembered)
      lossGrowths_.pop_front();
    if (++stepsWithinBudget_ > kStepsRemembered)
      highestOverBudget_ = 0;
    previousStep_ = settledChoices();
    step_.clear();
    if (isFirstStep_)
      leastLossGrowth_ = lossLevel_ - startLevel_;
    isFirstStep_ &= awaitsReading_.exchange(false);
  }
  if (meter_)
    meter_->beginStep();
  startLevel_ = inUse() - heldBytes_;
  reading_.unavoidable = std::max(reading_.unavoidable, startLevel_ + leastLossGrowth_);
  inputBytes_ = inputBytes;
  expectedGrowth_ = expectedLossGrowth(inputBytes);
}

// From the second highest, so that one spike changes nothing.
int64_t MemoryTracker::expectedLossGrowth(int64_t inputBytes) const {
  if (lossGrowths_.empty())
    return 0;
  std::vector sorted(lossGrowths_.begin(), lossGrowths_.end());
  std::ranges::sort(sorted, std::greater());
  const auto [growth, itsInputBytes] = sorted[sorted.size() > 1 ? 1 : 0];
  const double scale = static_cast<double>(inputBytes + 1) / static_cast<double>(itsInputBytes + 1);
  return std::llround(
      std::min(static_cast<double>(growth) * std::min(scale, kMostGrowth), double{kMaxBytes}));
}

} // namespace gradplan
