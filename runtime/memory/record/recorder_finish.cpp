// The end of a recording: what the segment must keep, and whether it may run as written.

#include "planner/ir/graph.h"
#include "runtime/memory/record/operator_traits.h"
#include "runtime/memory/record/recorder.h"

namespace gradplan {
namespace {

/// Running Python again must free more than this part of what a segment saves, and more than a few
/// bytes.
constexpr int64_t kNotableShare = 128;

constexpr const char* kRawKernel = "a tensor that no recorded operator made";

} // namespace

/// The bytes that stay because they cannot be replayed.
struct Recorder::Kept {
  int64_t ofCollectives = 0;
  int64_t ofOthers = 0;
};

void Recorder::finish() {
  for (Slot& slot : slots_) {
    if (const auto storage = slot.value ? slot.storage.lock() : nullptr;
        storage && slot.watch.stop(*storage))
      makeInput(slot, "");
  }
  RecordedSegment segment{.inputBytes = inputBytes_};
  const std::vector<std::shared_ptr<SavedStorage>> saved = addSavedValues(segment);
  if (saved.empty())
    return;
  dropUnneeded(segment);

  const auto [ofCollectives, ofOthers] = findObstacles();
  int64_t savedBytes = tape_.obstacleBytes = std::min(ofCollectives + ofOthers, kMaxSegmentBytes);
  for (const Tape::Value& value : tape_.values)
    savedBytes += value.isSaved ? value.bytes : 0;
  const int64_t notable = std::max<int64_t>(savedBytes / kNotableShare, kFewBytes);
  tape_.canRerun = isCheckpoint() && (hasLargeCollective_ || ofOthers > notable);
  if (tape_.canRerun) {
    for (auto [entry, storage] : llvm::zip(kernels_->saved, saved_)) {
      if (const std::shared_ptr<SavedStorage> living = storage.lock())
        entry.value = living->value;
    }
  } else {
    kernels_->checkpoint.reset();
    kernels_->saved = {};
  }

  // All ranks must repeat a collective or none may, so that cannot depend on a rank's room.
  using Policy = RecordedSegment::Policy;
  if (tape_.canRerun && hasCollective_)
    segment.policy = Policy::AlwaysRerun;
  else if (usesOtherDevice_)
    segment.policy = Policy::KeepNothing;
  else if (hasEvicted_)
    segment.policy = Policy::KeepNothingReplayable;
  segment.name = name_.empty() ? nameFromWeights() : name_;
  segment.tape = std::move(tape_);
  segment.values = std::move(values_);
  segment.kernels = std::move(kernels_);
  const auto tracked =
      std::make_shared<TrackedSegment>(context_.tracker, context_.backwards, std::move(segment));
  for (const std::shared_ptr<SavedStorage>& storage : saved)
    storage->segment = tracked;
}

std::vector<std::shared_ptr<SavedStorage>> Recorder::addSavedValues(RecordedSegment& segment) {
  std::vector<std::shared_ptr<SavedStorage>> all;
  segment.nested.resize(nestedCount_);
  for (const Slot& slot : slots_) {
    const std::shared_ptr<SavedStorage> saved = slot.saved.lock();
    if (!saved)
      continue;
    all.push_back(saved);
    saved->recompute = nullptr;
    saved->value = slot.value ? *slot.value : addValue({}, nullptr);
    const bool isHeld = saved->data != nullptr;
    values_[saved->value] = std::move(saved->data);
    if (isHeld || slot.nested == 0)
      tape_.values[saved->value].isSaved = true;
    else
      segment.nested[slot.nested - 1].push_back(saved->value);
    if (slot.value && slot.storage.use_count() > (isHeld ? 1 : 0)) {
      saved->escaped = EscapedStorage::watch(slot.storage.lock());
      kernels_->escaped.emplace_back(saved->value, saved->escaped);
    }
  }
  return all;
}

void Recorder::dropUnneeded(const RecordedSegment& segment) {
  std::vector<ValueId> saved;
  std::vector<bool> isNeeded(values_.size());
  for (ValueId id = 0; id < values_.size(); ++id) {
    if (tape_.values[id].isSaved)
      isNeeded[saved.emplace_back(id)] = true;
  }
  for (const std::vector<ValueId>& group : segment.nested)
    llvm::append_range(saved, group);
  const std::vector<bool> runs = tape_.operatorsFor(saved, [](ValueId) { return false; });
  for (size_t op = 0; op < runs.size(); ++op) {
    for (const ValueId id : tape_.operators[op].inputs)
      isNeeded[id] = isNeeded[id] || runs[op];
    if (!runs[op])
      kernels_->calls[op] = nullptr;
  }
  for (ValueId id = 0; id < values_.size(); ++id) {
    if (!isNeeded[id])
      values_[id] = nullptr;
  }
}

// An input that nothing but this tape holds was made inside the segment.
int64_t Recorder::bytesHeldOnlyHere(const Slot& slot) const {
  const std::shared_ptr<SavedStorage> saved = slot.value ? nullptr : slot.saved.lock();
  const c10::StorageImpl* storage = slot.storage._unsafe_get_target();
  if (!storage) {
    const auto* whole = saved ? static_cast<at::Tensor*>(values_[saved->value].get()) : nullptr;
    return whole && whole->use_count() == 1 ? whole->numel() * whole->element_size() : 0;
  }
  const Data* input = slot.input ? &values_[*slot.input] : nullptr;
  const auto* read =
      input && input->use_count() == 1 ? static_cast<Snapshot*>(input->get()) : nullptr;
  if (slot.storage.expired())
    return read ? read->bytes() : 0;
  const size_t ours = (saved ? 1 : 0) + (read && read->shares(storage) ? 1 : 0);
  return slot.storage.use_count() == ours ? static_cast<int64_t>(storage->nbytes()) : 0;
}

Recorder::Kept Recorder::findObstacles() {
  Kept kept;
  llvm::SmallSetVector<llvm::StringRef, 4> names;
  bool hasUnnamed = false;
  for (const Slot& slot : slots_) {
    const int64_t bytes = bytesHeldOnlyHere(slot);
    (slot.isFromCollective ? kept.ofCollectives : kept.ofOthers) += bytes;
    if (bytes > 0 && !slot.obstacle.empty())
      names.insert(slot.obstacle);
    hasUnnamed |= slot.obstacle.empty() && std::cmp_greater(bytes, kFewBytes / 64);
  }
  for (const llvm::StringRef name : names)
    tape_.obstacles.push_back(name.str());
  if (hasUnnamed && names.empty())
    tape_.obstacles.emplace_back(kRawKernel);
  return kept;
}

std::string Recorder::nameFromWeights() const {
  std::optional<llvm::StringRef> common;
  for (const WeightIndex::Entry* weight : weights_)
    common = commonModule(common.value_or(ownerOf(weight->name)), ownerOf(weight->name));
  return common.value_or("").str();
}

} // namespace gradplan
