#include "runtime/memory/record/saved_tensor.h"

#include "planner/trace/engine.h"
#include "planner/trace/profile/profiler.h"

namespace gradplan {

TrackedSegment::TrackedSegment(std::shared_ptr<MemoryTracker> tracker, BackwardCount backwards,
                               RecordedSegment segment)
    : noteReplay(Profiler::noteSegment(segment.tape, segment.name)), tracker(std::move(tracker)),
      backwards(std::move(backwards)), id(this->tracker->add(std::move(segment))) {}

Data TrackedSegment::fetch(ValueId value) {
  if (noteReplay)
    std::exchange(noteReplay, nullptr)();
  engine::GraphTask* task = engine::currentTask();
  const bool isLast = task && !engine::retainsGraph(*task);
  if (task && latestTask.exchange(engine::idOf(*task)) != engine::idOf(*task)) {
    *backwards += engine::runsWholeGraph(*task) ? 1 : 0;
    if (!isLast)
      engine::queueFinalCallback(*task, [tracker = tracker] { tracker->endBackward(); });
  }
  return tracker->fetch(id, value, isLast);
}

SavedStorage::~SavedStorage() {
  if (segment)
    segment->tracker->release(segment->id, value);
}

// A tensor that is saved whole may belong to another stream than the segment's replay.
Data SavedStorage::fetch(bool isWhole) const {
  const c10::impl::ExcludeDispatchKeyGuard unrecorded(kRecordingKey);
  if (!segment)
    return data ? data : recompute();
  if (Data held = isWhole ? segment->tracker->find(segment->id, value) : nullptr)
    return held;
  Data restored = segment->fetch(value);
  c10::Storage original = escaped ? escaped->lock() : c10::Storage();
  return original ? std::make_shared<Snapshot>(std::move(original)) : restored;
}

at::Tensor withoutHistory(const at::Tensor& tensor) {
  return tensor.is_leaf() ? tensor : tensor.tensor_data();
}

void SavedTensor::call_pack_hook(const at::Tensor& tensor) {
  counter_ = tensor.unsafeGetTensorImpl()->version_counter();
  version_ = counter_.current_version();
  if (tensor.is_leaf() || tensor.grad_fn()->sequence_nr() + 1 != at::sequence_number::peek())
    input_ = tensor.unsafeGetTensorImpl();
  reference_ = save_(tensor);
  if (!reference_.storage)
    tensor_ = withoutHistory(tensor);
}

at::Tensor SavedTensor::call_unpack_hook() {
  // Autograd leaves this check out for a tensor that has gone through hooks.
  TORCH_CHECK(counter_.current_version() == version_,
              "one of the variables needed for gradient computation has been modified by an "
              "inplace operation: it is at version ",
              counter_.current_version(), "; expected version ", version_, " instead");
  const auto& [storage, geometry] = reference_;
  if (!storage)
    return tensor_;
  for (const auto& [input, assigned] : llvm::reverse(storage->assigned)) {
    if (input == input_)
      return assigned;
  }
  const Data data = storage->fetch(/*isWhole=*/!geometry);
  if (!geometry)
    return *static_cast<at::Tensor*>(data.get());
  at::Tensor tensor = geometry->over(static_cast<Snapshot*>(data.get())->unguarded());
  tensor.unsafeGetTensorImpl()->set_version_counter(counter_);
  return tensor;
}

} // namespace gradplan
