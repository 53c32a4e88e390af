#pragma once

#include "runtime/memory/segment_call.h"

namespace gradplan {

/// A call of a non-reentrant checkpoint. It holds each tensor that autograd saves, so that backward
/// need not ask the checkpoint for it. Python's saved-tensor hooks call it, under the GIL.
class NonReentrantCall : SegmentCall, public std::enable_shared_from_this<NonReentrantCall> {
public:
  /// Stands for one saved tensor, for as long as autograd may need it.
  class Saved {
  public:
    Saved(std::shared_ptr<NonReentrantCall> call, size_t index)
        : call_(std::move(call)), index_(index) {}
    ~Saved() { call_->forget(index_); }
    Saved(const Saved&) = delete;
    Saved& operator=(const Saved&) = delete;

    /// Undefined if the checkpoint must recompute it.
    at::Tensor take() { return call_->take(index_); }

  private:
    std::shared_ptr<NonReentrantCall> call_;
    size_t index_;
  };

  /// The forward begins. A checkpoint `isAdded` if the model has none here.
  NonReentrantCall(Budget& budget, const SegmentId& id, at::TensorList inputs, bool isAdded);

  std::unique_ptr<Saved> save(const at::Tensor& tensor);
  /// The forward has returned, or has thrown.
  void finish();
  using SegmentCall::abandon;

  /// An added checkpoint that must not run its block again gives way: the call then holds the
  /// activations for good, as if there were no checkpoint. Call it during the forward.
  void giveWay() { hasGivenWay_ = true; }
  bool hasGivenWay() const { return hasGivenWay_; }
  /// Why an added checkpoint must not be used again, if that is so. Call these after `finish`.
  std::optional<CheckpointReason> obstacle() const { return obstacle_; }
  bool changesBuffers() const;

private:
  struct Slot {
    at::Tensor tensor;
    int64_t version = 0;

    bool isOverwritten() const { return tensor.defined() && tensor._version() != version; }
  };
  using Slots = std::vector<Slot>;

  at::Tensor take(size_t index);
  void forget(size_t index);

  bool isAdded_;
  std::weak_ptr<Slots> slots_;
  /// Set while the slots are not the ledger's to let go.
  std::shared_ptr<Slots> owned_;
  bool isInForward_ = true;
  bool isInBackward_ = false;
  bool hasGivenWay_ = false;
  std::optional<CheckpointReason> obstacle_;
};

} // namespace gradplan
