#include "runtime/recompute/saved_values.h"

#include "passes/recompute/evictions.h"

namespace gradplan {

void replay(const Tape& tape, llvm::ArrayRef<ValueId> wanted, Values& values,
            llvm::function_ref<void(uint32_t)> run) {
  const std::vector<bool> runs =
      tape.operatorsFor(wanted, [&](ValueId id) { return values[id] != nullptr; });
  constexpr uint32_t kNever = UINT32_MAX;
  std::vector<uint32_t> lastUse(values.size());
  llvm::transform(tape.values, lastUse.begin(), [](auto& v) { return v.producer.value_or(0); });
  for (uint32_t op = 0; op < runs.size(); ++op) {
    for (const ValueId id : tape.operators[op].inputs)
      lastUse[id] = runs[op] ? op : lastUse[id];
  }
  for (const ValueId id : wanted)
    lastUse[id] = kNever;
  std::vector<std::pair<uint32_t, ValueId>> deaths;
  deaths.reserve(values.size());
  for (ValueId id = 0; id < values.size(); ++id)
    deaths.emplace_back(lastUse[id], id);
  llvm::sort(deaths);

  auto death = deaths.begin();
  for (uint32_t op = 0; op < runs.size(); ++op) {
    if (runs[op])
      run(op);
    for (; death != deaths.end() && death->first == op; ++death)
      values[death->second] = nullptr;
  }
}

void SavedValues::Restore::run() {
  kernels->refresh(values);
  if (llvm::all_of(wanted, [&](ValueId id) { return values[id] != nullptr; }))
    return;
  if (isRerun)
    kernels->rerun(values);
  else
    replay(*tape, wanted, values, [&](uint32_t op) { kernels->run(op, values); });
}

// Replays with values that have only a size. Results stand in the order of their operators.
int64_t SavedValues::Restore::peakBytes() const {
  int64_t used = 0;
  int64_t peak = 0;
  ValueId next = 0;
  Values counted = values;
  replay(*tape, wanted, counted, [&](uint32_t op) {
    for (; next < counted.size() && tape->values[next].producer <= op; ++next) {
      if (tape->values[next].producer != op || counted[next])
        continue;
      const int64_t bytes = tape->values[next].bytes;
      peak = std::max(peak, used += bytes);
      counted[next] = Data(&used, [bytes](int64_t* total) { *total -= bytes; });
    }
  });
  return peak;
}

Microseconds SavedValues::Restore::estimate(bool ifNothingKept) const {
  const std::vector<bool> runs = tape->operatorsFor(
      wanted, [&](ValueId id) { return !ifNothingKept && values[id] != nullptr; });
  Microseconds time = 0;
  for (size_t op = 0; op < runs.size(); ++op)
    time += runs[op] ? tape->operators[op].time : 0;
  return time;
}

SavedValues::SavedValues(RecordedSegment segment)
    : name_(std::move(segment.name)), tape_(std::make_shared<Tape>(std::move(segment.tape))),
      kernels_(std::move(segment.kernels)), values_(std::move(segment.values)),
      nested_(std::move(segment.nested)), isReleased_(values_.size()),
      heldBytes_(tape_->canRerun ? tape_->obstacleBytes : 0) {
  for (ValueId id = 0; id < values_.size(); ++id)
    heldBytes_ += values_[id] ? evictableBytes(id) : 0;
}

NamedChoice SavedValues::choice() const {
  return {name_, reasonAfter(evictions_, taken_),
          countTensors(llvm::ArrayRef<Eviction>(evictions_).drop_front(taken_)),
          countTensors(evictions_), tape_->obstacles};
}

const Eviction* SavedValues::nextEviction() {
  if (evictions_.empty() && !isFinal())
    evictions_ = planEvictions(*tape_);
  return taken_ < evictions_.size() && !isFinal() ? &evictions_[taken_] : nullptr;
}

void SavedValues::evict(Values& freed) {
  const Eviction& eviction = evictions_[taken_++];
  for (const ValueId id : eviction.values)
    drop(id, freed);
  if (!eviction.isRerun())
    return;
  for (ValueId id = 0; id < values_.size(); ++id)
    drop(id, freed);
  heldBytes_ = 0;
  hasRerun_ = true;
}

void SavedValues::evictReplayable(Values& freed) {
  for (const Eviction* next = nextEviction(); next && !next->isRerun(); next = nextEviction())
    evict(freed);
}

void SavedValues::evictNested(Values& freed, std::optional<ValueId> except) {
  for (const std::vector<ValueId>& group : nested_) {
    if (!hasRerun_ && !llvm::is_contained(group, except))
      llvm::for_each(group, [&](ValueId id) { drop(id, freed); });
  }
}

void SavedValues::release(ValueId id, Values& freed) {
  isReleased_[id] = true;
  drop(id, freed);
}

SavedValues::Restore SavedValues::beginRestore(ValueId id, Values& freed) {
  std::vector<ValueId> wanted;
  for (ValueId saved = 0; saved < values_.size(); ++saved) {
    if (tape_->values[saved].isSaved)
      wanted.push_back(saved);
  }
  for (const std::vector<ValueId>& group : nested_) {
    if (hasRerun_ || llvm::is_contained(group, id))
      llvm::append_range(wanted, group);
  }
  evictNested(freed, id);
  std::erase_if(wanted, [&](ValueId saved) { return isReleased_[saved]; });
  return {tape_, kernels_, values_, std::move(wanted), hasRerun_};
}

void SavedValues::endRestore(const Restore& restore, bool isLastBackward, Values& freed) {
  for (const ValueId id : restore.wanted) {
    if (!values_[id] && !isReleased_[id]) {
      values_[id] = restore.values[id];
      heldBytes_ += evictableBytes(id);
    }
  }
  taken_ = 0;
  if (!isLastBackward || (!nested_.empty() && !hasRerun_))
    return;
  std::vector<bool> stays(values_.size());
  for (const ValueId id : restore.wanted)
    stays[id] = true;
  for (ValueId id = 0; id < values_.size(); ++id) {
    if (!stays[id])
      drop(id, freed);
  }
  freed.push_back(std::const_pointer_cast<Kernels>(std::exchange(kernels_, nullptr)));
  heldBytes_ = 0;
}

int64_t SavedValues::evictableBytes(ValueId id) const {
  const auto& [bytes, producer, isSaved] = tape_->values[id];
  return producer && isSaved && !isFinal() ? bytes : 0;
}

void SavedValues::drop(ValueId id, Values& freed) {
  if (!values_[id])
    return;
  heldBytes_ -= evictableBytes(id);
  freed.push_back(std::move(values_[id]));
}

} // namespace gradplan
