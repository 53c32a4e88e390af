#pragma once

#include "runtime/memory/record/kernel_call.h"
#include "runtime/recompute/memory_tracker.h"

#include <torch/csrc/autograd/saved_variable_hooks.h>

namespace gradplan {

/// The dispatch key at which operators are recorded. None between autograd and the backends is
/// free. This one comes before autocast, and torch itself does not use it.
inline constexpr c10::DispatchKey kRecordingKey = c10::DispatchKey::DeferredInit;

/// A segment's place in the tracker, for as long as autograd holds anything that it saved.
struct TrackedSegment {
  TrackedSegment(std::shared_ptr<MemoryTracker> tracker, BackwardCount backwards,
                 RecordedSegment segment);
  ~TrackedSegment() { tracker->remove(id); }
  TrackedSegment(const TrackedSegment&) = delete;
  TrackedSegment& operator=(const TrackedSegment&) = delete;

  Data fetch(ValueId value);

  /// Only while a step is being profiled.
  std::function<void()> noteReplay;
  std::shared_ptr<MemoryTracker> tracker;
  BackwardCount backwards;
  MemoryTracker::SegmentId id;
  std::atomic<uint64_t> latestTask = UINT64_MAX;
};

/// What the tensors that a segment saves from one storage have in common.
struct SavedStorage {
  SavedStorage() = default;
  ~SavedStorage();
  SavedStorage(const SavedStorage&) = delete;
  SavedStorage& operator=(const SavedStorage&) = delete;

  /// A `Snapshot`, or an `at::Tensor` for one that is saved whole.
  Data fetch(bool isWhole) const;

  /// During the forward it has the data, or else a way to make that again.
  Data data;
  std::function<Data()> recompute;

  /// Afterwards the tracker has.
  std::shared_ptr<TrackedSegment> segment;
  ValueId value = 0;
  std::shared_ptr<EscapedStorage> escaped;
  /// For a checkpoint inside the segment, its inputs.
  std::shared_ptr<void> nestedInputs;
  /// The tensors over it whose `.data` the segment has assigned, each with its new data.
  std::vector<std::pair<const c10::TensorImpl*, at::Tensor>> assigned;
};

/// What autograd holds in the place of a saved tensor.
class SavedTensor : public torch::autograd::SavedVariableHooks {
public:
  /// No storage stands for a tensor that stays as it is, and no geometry for one saved whole.
  struct Reference {
    std::shared_ptr<SavedStorage> storage;
    std::optional<Geometry> geometry;
  };
  using Save = Reference (*)(const at::Tensor&);

  explicit SavedTensor(Save save) : save_(save) {}

  void call_pack_hook(const at::Tensor& tensor) override;
  at::Tensor call_unpack_hook() override;
  /// With nothing here, compiled autograd unpacks the tensor.
  std::optional<std::pair<c10::SafePyObject, c10::SafePyObject>>
  retrieve_unpack_hook_data() const override {
    return std::nullopt;
  }

private:
  Save save_;
  Reference reference_;
  at::Tensor tensor_;
  /// Autograd would hold an operator's input itself, and so see an assignment to its `.data`.
  const c10::TensorImpl* input_ = nullptr;
  c10::VariableVersion counter_;
  uint32_t version_ = 0;
};

/// Without its node, which would otherwise hold itself through its own output.
at::Tensor withoutHistory(const at::Tensor& tensor);

} // namespace gradplan
