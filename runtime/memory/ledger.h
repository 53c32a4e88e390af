#pragma once

#include "planner/ir/program.h"
#include "runtime/memory/meter.h"

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>

namespace gradplan {

/// Owns the activations that segments hold for backward, and lets go of them when the device is
/// about to exceed its budget. Their segments then recompute them, as they would have anyway.
///
/// Any thread may call it. It frees activations with no lock held, as that can take the GIL.
class Ledger {
public:
  /// One call of a segment. Only the ledger writes to it.
  struct Entry {
    std::string name;
    CheckpointReason reason = CheckpointReason::Fits;
    /// What a recompute costs.
    Microseconds time = 0;
    int64_t inputBytes = 0;
    /// Null once they have been let go, or taken for backward.
    std::shared_ptr<void> activations;

    /// What holding them takes. It is 0 until the call has returned.
    int64_t bytes = 0;
    /// The highest level while this was the latest call to await backward.
    int64_t highest = 0;
    /// Whether there was room for the call in this place of an earlier step.
    bool isExpectedToFit = true;
  };
  using Ticket = std::shared_ptr<Entry>;

  /// How far the level rose in some stretch of time: at most, and in the end.
  struct Rise {
    int64_t most = 0;
    int64_t last = 0;
  };

  using MakeMeter = llvm::function_ref<std::unique_ptr<Meter>(Meter::Listener)>;
  static std::shared_ptr<Ledger> create(MakeMeter makeMeter);

  /// Without a meter, no call may hold activations.
  bool hasMeter() const { return meter_ != nullptr; }
  /// `room` is what the device's allocator can hold without flushing its cache.
  void setLimits(int64_t budget, int64_t room);

  /// A call begins, and awaits backward from now on.
  Ticket open(Entry entry);
  /// It has returned.
  void settle(const Ticket& ticket, int64_t bytes);
  /// It must be recomputed, however much room there is.
  void revoke(const Ticket& ticket, CheckpointReason reason);
  /// Its backward begins. Returns its activations, if they are still there.
  std::shared_ptr<void> take(const Ticket& ticket);
  /// It will have no backward, or has no checkpoint after all.
  void abandon(const Ticket& ticket);

  /// Only one rise is measured at a time.
  void beginRise();
  Rise endRise();

  /// Whether this much more would fit, if all activations were let go.
  bool couldFit(int64_t bytes);

  int64_t budget() const { return budget_; }
  /// The most that was in use, if a recent step went over the budget with no activations to free.
  std::optional<int64_t> leastBudget();
  /// The calls of the latest step to reach backward.
  std::vector<Entry> latestStep();

private:
  void makeRoom();
  bool letGoOfAll();
  int64_t inUse() const { return meter_ ? meter_->inUse() : 0; }
  /// What would be in use if all activations were let go. The highest levels take note of it.
  int64_t noteLevel(int64_t inUse);
  int64_t limit() const;
  Entry* nextToLetGo() const;
  std::shared_ptr<void> release(Entry& entry);
  std::shared_ptr<void> close(const Ticket& ticket);
  void beginStep();
  void planFromStep();
  int64_t expectedLossRise(int64_t inputBytes) const;

  std::atomic<int64_t> budget_ = kMaxBytes;
  std::unique_ptr<Meter> meter_;

  std::mutex mutex_;
  int64_t room_ = kMaxBytes;
  /// The level as this step began, and how far above that its loss is expected to take it.
  int64_t startLevel_ = 0;
  int64_t expectedRise_ = 0;
  /// That rise in recent steps, each with the bytes of its first call's input.
  std::deque<std::pair<int64_t, int64_t>> lossRises_;
  /// Those that await backward, oldest first, and the bytes that they hold.
  std::vector<Ticket> pending_;
  int64_t heldBytes_ = 0;
  std::vector<Ticket> step_;
  bool hasReachedBackward_ = false;
  std::vector<Ticket> previousStep_;
  /// For each place in a step, whether the plan keeps its activations.
  std::vector<bool> plan_;
  int64_t stepsSincePlan_ = 0;
  int64_t riseFrom_ = 0;
  int64_t riseTo_ = 0;
  int64_t highestOverBudget_ = 0;
  size_t stepsWithinBudget_ = 0;
};

} // namespace gradplan
