#include "runtime/memory/segment_call.h"

#include "runtime/c10d/collective_tap.h"

namespace gradplan {
namespace {

/// What a segment leaves behind in its first calls may be only a cache that it fills once.
constexpr int kMostInspections = 3;

int64_t bytesOf(at::TensorList tensors) {
  int64_t bytes = 0;
  for (const at::Tensor& tensor : tensors)
    bytes += tensor.defined() && !tensor.is_nested() ? tensor.numel() * tensor.element_size() : 0;
  return bytes;
}

Shapes joined(Shapes first, const Shapes& second) {
  llvm::append_range(first, second);
  return first;
}

int64_t sumOfVersions(at::TensorList tensors) {
  Versions versions;
  versions.add(tensors);
  return versions.sum();
}

} // namespace

SegmentCall::SegmentCall(Budget& budget, Kind kind, const SegmentId& id, at::TensorList inputs)
    : kind_(kind), name_(id.name), ledger_(budget.ledger_), record_(budget.recordFor(id.key)),
      shapes_(joined(shapesOf(inputs), budget.inputShapes_)),
      inputBytes_(bytesOf(inputs.slice(0, std::min<size_t>(inputs.size(), 1)))),
      reason_(reasonBeforeRunning()), running_(Running{.budget = &budget}) {
  isInspected_ = !record_->effects ||
                 (reason_ == CheckpointReason::Leaks && record_->inspections < kMostInspections);
}

std::optional<CheckpointReason> SegmentCall::obstacleIn(const Effects& effects) const {
  if (effects.hasCollectives)
    return CheckpointReason::Collectives;
  // An added checkpoint runs again on copies of the buffers.
  if (effects.changesOthers || effects.hasOwnGenerator ||
      (effects.changesBuffers && kind_ != Kind::Added))
    return CheckpointReason::ChangesState;
  // With gradients on, what it leaves behind would begin to carry them.
  if (effects.leaks && kind_ == Kind::Reentrant)
    return CheckpointReason::Leaks;
  return std::nullopt;
}

CheckpointReason SegmentCall::reasonBeforeRunning() const {
  const std::optional<Effects>& effects = record_->effects;
  if (const auto obstacle = effects ? obstacleIn(*effects) : std::nullopt)
    return *obstacle;
  if (!effects || !record_->hasRunBackward)
    return CheckpointReason::FirstStep;
  if (!ledger_->hasMeter() || effects->usesOtherDevice)
    return CheckpointReason::NoRoom;
  if (kind_ != Kind::Reentrant)
    return CheckpointReason::Fits;
  // A reentrant segment's graph cannot be let go until it is whole.
  const double need =
      std::min(record_->needs.bound(shapes_).value_or(kMaxBytes), double{kMaxBytes});
  return ledger_->couldFit(std::llround(need)) ? CheckpointReason::Fits : CheckpointReason::NoRoom;
}

void SegmentCall::beginForward(std::shared_ptr<void> activations) {
  if (!running_)
    return;
  Budget& budget = *running_->budget;
  if (kind_ != Kind::Added && mayKeep()) {
    running_->buffers = budget.buffers_();
    running_->bufferVersions = sumOfVersions(running_->buffers);
  }
  running_->collectives = collectivesOfThisThread();
  const std::optional<Effects>& effects = record_->effects;
  const double scale =
      static_cast<double>(inputBytes_ + 1) / static_cast<double>(record_->inspectedBytes + 1);
  const double time = effects ? static_cast<double>(effects->time) * scale : 0;
  ticket_ = ledger_->open({.name = name_,
                           .reason = reason_,
                           .time = std::llround(std::min(time, double{kMaxTime})),
                           .inputBytes = inputBytes_,
                           .activations = std::move(activations)});
  ledger_->beginRise();
  budget.isInSegment_ = true;
  if (isInspected_)
    running_->inspector = std::make_unique<Inspector>(budget.device());
}

std::optional<CheckpointReason> SegmentCall::endForward(at::TensorList outputs) {
  if (!running_)
    return std::nullopt;
  const Running running = std::move(*running_);
  running_.reset();
  running.budget->isInSegment_ = false;

  // Its output would be there in any case. Where that is out of sight, it is like its input.
  const Ledger::Rise rise = ledger_->endRise();
  if (mayKeep())
    ledger_->settle(ticket_, rise.last - (outputs.empty() ? inputBytes_ : bytesOf(outputs)));
  if (mayKeep() && kind_ == Kind::Reentrant)
    record_->needs.note(shapes_, static_cast<double>(rise.most));

  std::optional<Effects>& effects = record_->effects;
  if (running.inspector) {
    effects = running.inspector->finish(outputs, running.budget->buffers_());
    record_->inspections += 1;
    record_->inspectedBytes = inputBytes_;
  }
  if (!effects)
    return std::nullopt;
  effects->hasCollectives |= collectivesOfThisThread() != running.collectives;
  if (const std::optional<CheckpointReason> obstacle = obstacleIn(*effects))
    return obstacle;
  return changedBuffers(running) ? std::optional(CheckpointReason::ChangesState) : std::nullopt;
}

bool SegmentCall::changedBuffers(const Running& running) {
  if (running.buffers.empty())
    return false;
  const std::vector<at::Tensor> now = running.budget->buffers_();
  return !std::ranges::equal(now, running.buffers, std::mem_fn(&at::Tensor::is_same)) ||
         sumOfVersions(now) != running.bufferVersions;
}

std::shared_ptr<void> SegmentCall::beginBackward() {
  record_->hasRunBackward = true;
  return ledger_->take(ticket_);
}

void SegmentCall::abandon() {
  if (running_ && ticket_)
    running_->budget->isInSegment_ = false;
  running_.reset();
  if (ticket_)
    ledger_->abandon(ticket_);
}

} // namespace gradplan
