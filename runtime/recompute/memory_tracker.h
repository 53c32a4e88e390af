#pragma once

#include "planner/cost/eviction_sweep.h"
#include "planner/cost/memory_reading.h"
#include "runtime/recompute/saved_values.h"

#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <mutex>

namespace gradplan {

/// Counts the bytes of tensors on one device. Any thread may call it.
class Meter {
public:
  virtual ~Meter() = default;

  /// Includes the allocation that room is being made for.
  virtual int64_t inUse() const = 0;
  /// A step lasts while any segment awaits backward.
  virtual void beginStep() {}
};

/// Holds what segments have saved for backward. When an allocation is about to exceed the budget,
/// it evicts the values that are cheapest to recompute.
///
/// Any thread may call it. It runs kernels and frees values with no lock held.
class MemoryTracker {
public:
  /// Higher for a later call.
  using SegmentId = uint64_t;

  /// A level is what is in use, without the saved tensors that could be evicted.
  struct Status {
    int64_t level;
    /// The highest level of the latest step before backward reached a segment.
    int64_t lossLevel;
    /// Evictions begin above this.
    int64_t limit;
    /// Whether backward has yet to reach any segment of a first step.
    bool isInFirstStep;
    bool repeatsFirstStep;
  };

  /// Since the tracker was made.
  struct Totals {
    /// Those in which backward has reached a segment.
    int64_t steps = 0;
    int64_t peak = 0;
    bool hasExceededBudget = false;
    /// By the tapes' estimates: the time of the replays, and their time if nothing had been kept.
    Microseconds replayed = 0;
    Microseconds ifNothingKept = 0;
  };

  /// Without a meter, it evicts everything at once.
  explicit MemoryTracker(std::unique_ptr<Meter> meter = nullptr) : meter_(std::move(meter)) {}

  /// If set before the first segment, it runs each replay of a whole one, and gets its estimate.
  std::function<void(Microseconds, llvm::function_ref<void()>)> timeReplay;

  bool hasMeter() const { return meter_ != nullptr; }
  int64_t budget() const { return budget_; }
  /// `room` is what the device's allocator can hold without flushing its cache.
  void setLimits(int64_t budget, int64_t room);

  /// For the thread that allocates, which must hold no lock of the allocator. `makeRoom` returns
  /// whether the allocation fits, and `evictAll` whether it has freed anything.
  bool makeRoom();
  bool evictAll();
  void noteAllocation() { peak_ = std::max<int64_t>(peak_, inUse()); }

  SegmentId add(RecordedSegment segment);
  /// Null if the value has been evicted.
  Data find(SegmentId segment, ValueId value);
  /// The first fetch of a backward pass restores all of the segment's saved values.
  Data fetch(SegmentId segment, ValueId value, bool isLastBackward);
  /// A backward pass that retains its graph has ended.
  void endBackward();
  /// Autograd needs the value no longer, or none of the segment's.
  void release(SegmentId segment, ValueId value);
  void remove(SegmentId segment);

  /// Whether backward has reached a segment since the latest was added.
  bool isBetweenSteps();
  Status status();
  /// Makes a second micro-batch a first step too, unless `read` comes before it. Its peak is
  /// higher, as it holds the gradients of the first.
  void awaitReading() { awaitsReading_ = true; }
  /// This step's loss has taken less than the next one's will, which may reach this level.
  void expectAtLoss(int64_t level);
  /// The most that was in use, if a recent step went over the budget with nothing to evict.
  std::optional<int64_t> leastBudget();
  MemoryReading read();
  Totals totals();
  /// The calls of the latest step to reach backward.
  std::vector<NamedChoice> latestStep();

private:
  struct Segment {
    SavedValues values;
    /// Its place in the queue, if it has one.
    std::optional<double> price;
    /// Says why it has evicted all, where that was not for want of room.
    std::optional<CheckpointReason> reason;
    int restores = 0;
    bool hasReachedBackward = false;
  };

  std::vector<NamedChoice> settledChoices() const;
  /// Keeps the total of held bytes and the queue up to date.
  void change(SegmentId id, llvm::function_ref<void(Segment&)> apply);
  void setInBackward(std::optional<SegmentId> id, Values& freed);
  bool evictCheapest(Values& freed);
  int64_t inUse() const { return meter_ ? meter_->inUse() : 0; }
  void notePeak();
  void beginStep(int64_t inputBytes);
  int64_t expectedLossGrowth(int64_t inputBytes) const;

  std::atomic<int64_t> budget_ = kMaxBytes;
  std::unique_ptr<Meter> meter_;
  /// The most that has been in use since `notePeak` last ran.
  std::atomic<int64_t> peak_ = 0;

  std::mutex mutex_;
  int64_t room_ = kMaxBytes;
  SegmentId nextId_ = 0;
  std::map<SegmentId, Segment> segments_;
  int64_t heldBytes_ = 0;
  EvictionQueue queue_;
  /// These join the queue only when room is short, so a loose budget plans no evictions.
  std::set<SegmentId> unqueued_;
  /// The segment that backward is working on. It would need an evicted value back at once.
  std::optional<SegmentId> inBackward_;

  /// A segment's choice is settled when backward reaches it.
  std::map<SegmentId, std::optional<NamedChoice>> step_;
  std::vector<NamedChoice> previousStep_;
  bool isFirstStep_ = true;
  std::atomic<bool> awaitsReading_ = false;
  bool hasReachedBackward_ = false;

  /// The levels at this step's first segment and at its loss.
  int64_t startLevel_ = 0;
  int64_t lossLevel_ = 0;
  int64_t nextLossLevel_ = 0;
  int64_t inputBytes_ = 0;
  int64_t expectedGrowth_ = 0;
  /// The growth from the one to the other in recent steps, each with its `inputBytes_`.
  std::deque<std::pair<int64_t, int64_t>> lossGrowths_;
  /// That of the first step, whose loss took as little as it can.
  int64_t leastLossGrowth_ = 0;
  MemoryReading reading_;
  Totals totals_;
  int64_t highestOverBudget_ = 0;
  size_t stepsWithinBudget_ = 0;
};

} // namespace gradplan
