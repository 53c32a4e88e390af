#pragma once

#include "runtime/memory/budget.h"

namespace gradplan {

/// One call of a checkpointed segment under a budget, from its forward until its backward.
///
/// The checkpoint itself stays in place, so autograd sees the same graph whatever is decided. The
/// call only holds the segment's activations beside it, which spares the recompute if the ledger
/// has not let them go by then.
class SegmentCall {
public:
  SegmentCall(const SegmentCall&) = delete;
  SegmentCall& operator=(const SegmentCall&) = delete;

protected:
  enum class Kind : uint8_t { Reentrant, NonReentrant, Added };

  /// Call `admitsSegment` first. The budget must live until `endForward` or `abandon`.
  SegmentCall(Budget& budget, Kind kind, const SegmentId& id, at::TensorList inputs);
  ~SegmentCall() { abandon(); }

  /// Whether there is any reason to hold its activations.
  bool mayKeep() const { return reason_ == CheckpointReason::Fits; }

  /// The ledger owns the `activations`, which are null for a call that holds none.
  void beginForward(std::shared_ptr<void> activations);
  /// Returns what stands in the way of leaving the recompute out, or of running it, if anything.
  std::optional<CheckpointReason> endForward(at::TensorList outputs);
  /// Returns the activations, if they are still there.
  std::shared_ptr<void> beginBackward();
  void abandon();

  void revoke(CheckpointReason reason) { ledger_->revoke(ticket_, reason); }
  /// Measures what running with gradients on takes, for later calls to check that they have room.
  template <typename Run>
  auto measuringNeed(const Run& run) {
    ledger_->beginRise();
    auto result = run();
    record_->needs.note(shapes_, static_cast<double>(ledger_->endRise().most));
    return result;
  }

  const SegmentRecord& record() const { return *record_; }

private:
  /// What lasts only for the forward.
  struct Running {
    Budget* budget = nullptr;
    uint64_t collectives = 0;
    std::vector<at::Tensor> buffers;
    int64_t bufferVersions = 0;
    std::unique_ptr<Inspector> inspector;
  };

  std::optional<CheckpointReason> obstacleIn(const Effects& effects) const;
  CheckpointReason reasonBeforeRunning() const;
  static bool changedBuffers(const Running& running);

  Kind kind_;
  std::string name_;
  std::shared_ptr<Ledger> ledger_;
  std::shared_ptr<SegmentRecord> record_;
  /// Of its inputs and the model's, since a closure may hand it more than its inputs.
  Shapes shapes_;
  int64_t inputBytes_;
  bool isInspected_ = false;
  CheckpointReason reason_;
  std::optional<Running> running_;
  Ledger::Ticket ticket_;
};

} // namespace gradplan
