#pragma once

#include "planner/report/job/budget_words.h"

#include <memory>

namespace gradplan {

/// The memory of one value. Freeing it can take Python's GIL, so no lock may be held then.
using Data = std::shared_ptr<void>;
/// One for each of a tape's values, and null where that is not in memory.
using Values = std::vector<Data>;

/// Runs the operators of one tape. Any thread may call it.
class Kernels {
public:
  virtual ~Kernels() = default;

  /// Adds the values that the script still holds, and removes those that it has overwritten.
  virtual void refresh(Values& /*values*/) const {}
  /// Reads the operator's inputs, and sets its results where they are null.
  virtual void run(uint32_t op, Values& values) const = 0;
  /// Runs the script's own checkpoint as written, and sets all saved values.
  virtual void rerun(Values& values) const = 0;
};

/// Runs the operators that make the `wanted` values, and frees each temporary after its last use.
void replay(const Tape& tape, llvm::ArrayRef<ValueId> wanted, Values& values,
            llvm::function_ref<void(uint32_t)> run);

/// One call of a segment, as its forward has left it.
struct RecordedSegment {
  enum class Policy : uint8_t { KeepWhatFits, KeepNothingReplayable, KeepNothing, AlwaysRerun };

  std::string name;
  Tape tape;
  /// Its saved values, and the inputs that they are made from.
  Values values;
  /// What each checkpoint inside it has saved. These are never kept, and are made again in turn.
  std::vector<std::vector<ValueId>> nested;
  std::shared_ptr<const Kernels> kernels;
  /// Tells the size of the batch.
  int64_t inputBytes = 0;
  Policy policy = Policy::KeepWhatFits;
};

/// Keeps, evicts and restores the values of one call. It has no lock, and moves what it frees to
/// `freed`.
class SavedValues {
public:
  /// The work of a restore, which can be done with no lock.
  struct Restore {
    std::shared_ptr<const Tape> tape;
    std::shared_ptr<const Kernels> kernels;
    Values values;
    std::vector<ValueId> wanted;
    bool isRerun = false;

    void run();
    /// The most that a replay would hold at once, beyond what is held now.
    int64_t peakBytes() const;
    /// Its time by the tape's estimates, or what that would be if nothing had been kept.
    Microseconds estimate(bool ifNothingKept) const;
  };

  explicit SavedValues(RecordedSegment segment);

  const Data& find(ValueId id) const { return values_[id]; }
  /// What all evictions together would free.
  int64_t heldBytes() const { return heldBytes_; }
  /// Whether it has given up its tape, and so holds all that backward will read.
  bool isFinal() const { return !kernels_; }
  NamedChoice choice() const;

  /// Null if there is none left.
  const Eviction* nextEviction();
  void evict(Values& freed);
  void evictReplayable(Values& freed);
  /// All but those of the nested checkpoint that saved `except`.
  void evictNested(Values& freed, std::optional<ValueId> except = std::nullopt);
  /// Autograd has dropped its last reference.
  void release(ValueId id, Values& freed);

  /// For the segment's own saved values, and those of the nested checkpoint that saved `id`.
  Restore beginRestore(ValueId id, Values& freed);
  /// After the last backward, it gives up the tape if it can.
  void endRestore(const Restore& restore, bool isLastBackward, Values& freed);

private:
  int64_t evictableBytes(ValueId id) const;
  void drop(ValueId id, Values& freed);

  std::string name_;
  std::shared_ptr<const Tape> tape_;
  std::shared_ptr<const Kernels> kernels_;
  Values values_;
  std::vector<std::vector<ValueId>> nested_;
  std::vector<bool> isReleased_;
  int64_t heldBytes_ = 0;
  /// Planned when the first is needed.
  std::vector<Eviction> evictions_;
  size_t taken_ = 0;
  /// A rerun gives back the saved values, but not the inputs of a replay.
  bool hasRerun_ = false;
};

} // namespace gradplan
