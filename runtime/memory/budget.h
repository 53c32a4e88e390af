#pragma once

#include "runtime/memory/device_room.h"
#include "runtime/memory/extrapolation.h"
#include "runtime/memory/inspector.h"
#include "runtime/memory/ledger.h"

#include <map>

namespace gradplan {

/// What earlier calls have shown of one segment.
struct SegmentRecord {
  std::optional<Effects> effects;
  int inspections = 0;
  /// The bytes of its first input when it was inspected.
  int64_t inspectedBytes = 0;
  bool hasRunBackward = false;
  /// What it takes to run with gradients on. Only a reentrant one has this.
  Extrapolation needs;
};

/// Tells a segment from others. Calls with one key are told apart by their order in the forward.
struct SegmentId {
  int64_t key = 0;
  /// Without one, it goes by its place in the step.
  std::string name;
};

/// A model's memory budget, and what it knows of the model's segments. Only the thread that runs
/// the forward may call it.
class Budget {
public:
  using Buffers = std::function<std::vector<at::Tensor>()>;

  /// `size` is as `parseBudget` takes it. Without one, every segment is recomputed. The budget is
  /// for the device of the first of the `weights`.
  Budget(const std::optional<std::string>& size, at::TensorList weights);

  /// A segment that changes one of these is always recomputed.
  void watchBuffers(Buffers buffers) { buffers_ = std::move(buffers); }

  /// Returns a warning if the budget has proved too small, or cannot be kept.
  std::optional<std::string> beginForward(at::TensorList inputs);

  /// Whether a segment that begins now may keep its activations. One that begins inside another or
  /// in backward is part of a recompute, and must run as it did.
  bool admitsSegment() const;
  /// For a checkpoint that the budget cannot steer, to be named in reports.
  void leaveAlone(const std::string& name, CheckpointReason reason) { leftAlone_[name] = reason; }

  c10::Device device() const { return device_; }
  int64_t bytes() const { return ledger_->budget(); }
  /// How each segment ran in the latest step, in the order of the calls, and those left alone.
  std::vector<std::pair<std::string, CheckpointReason>> choices() const;
  std::string explain() const;

  /// While one lives, this thread's C++ checkpoints belong to the budget.
  class Scope {
  public:
    explicit Scope(Budget& budget) : outer_(std::exchange(innermost, &budget)) {}
    ~Scope() { innermost = outer_; }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

    static Budget* current() { return innermost; }

  private:
    static inline thread_local Budget* innermost = nullptr;
    Budget* outer_;
  };

private:
  friend class SegmentCall;

  std::shared_ptr<SegmentRecord> recordFor(int64_t key);
  void updateLimits();
  std::optional<std::string> nextWarning();

  c10::Device device_;
  Buffers buffers_ = [] { return std::vector<at::Tensor>(); };
  /// Empty for "auto".
  std::optional<int64_t> size_;
  /// Whether the device's allocator keeps no count, and whether the user has been told.
  bool isUncounted_ = false;
  bool hasWarned_ = false;
  std::shared_ptr<Ledger> ledger_;
  /// Only for an accelerator that counts its memory.
  std::optional<DeviceRoom> room_;
  std::map<std::pair<int64_t, int>, std::shared_ptr<SegmentRecord>> records_;
  /// For each key, its calls in this forward.
  std::map<int64_t, int> calls_;
  std::map<std::string, CheckpointReason> leftAlone_;
  /// Those of this forward's inputs.
  Shapes inputShapes_;
  bool isInSegment_ = false;
  int64_t leastReported_ = 0;
};

} // namespace gradplan
