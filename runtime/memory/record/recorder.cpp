#include "runtime/memory/record/recorder.h"

#include "planner/cost/devices.h"
#include "planner/ir/graph.h"
#include "planner/trace/profile/kernel_work.h"
#include "runtime/c10d/collective_tap.h"
#include "runtime/device/streams.h"
#include "runtime/memory/record/operator_traits.h"

#include <llvm/ADT/ScopeExit.h>
#include <llvm/Support/SaveAndRestore.h>

namespace gradplan {
namespace {

/// Running Python again must free more than this part of what a segment saves, and more than a few
/// bytes.
constexpr int64_t kNotableShare = 128;

int64_t bytesOf(const c10::Storage& storage) {
  return static_cast<int64_t>(std::min<size_t>(storage.nbytes(), kMaxSegmentBytes));
}

} // namespace

/// An operator that is being recorded.
struct Recorder::Call {
  const c10::OperatorHandle& op;
  /// The plain tensors among its arguments, and one use for each.
  std::vector<at::Tensor> tensors;
  llvm::SmallVector<Use, 4> uses;
  c10::Device device = at::kCPU;
  /// Null if it cannot be replayed.
  std::unique_ptr<KernelCall> kernel;
  llvm::SmallVector<Snapshot::Read, 4> reads;
  bool isCollective = false;
  size_t earlierSlots = 0;

  std::string name() const { return OperatorCall{op.schema()}.name().str(); }
};

Recorder::Recorder(RecordingContext context, std::string name, std::optional<Rerun> checkpoint)
    : context_(std::move(context)), name_(std::move(name)) {
  kernels_->checkpoint = std::move(checkpoint);
  if (!context_.device.is_cpu() && !context_.device.is_meta())
    stream_ = currentStream(context_.device);
}

void Recorder::record(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                      torch::jit::Stack& stack, llvm::function_ref<void()> run) {
  const size_t first = stack.size() - op.schema().arguments().size();
  const auto top = [&] { return llvm::ArrayRef<c10::IValue>(stack).drop_front(first); };
  Call call = beginCall(op, keys, top());
  const auto watchAgain = llvm::make_scope_exit([&] {
    for (const auto& [slot, isWritten] : call.uses) {
      if (slot->value && !slot->watch.start(slot->target()))
        makeInput(*slot, call.name());
    }
  });
  for (const auto& [slot, isWritten] : call.uses) {
    if (isWritten)
      beforeWrite(&slot->target());
    if (isWritten && slot->value)
      makeInput(*slot, call.name());
  }
  call.earlierSlots = slots_.size();

  const bool isInPlace = call.kernel && isFromAten(op.schema()) &&
                         op.schema().name().ends_with('_') && top().front().isTensor() &&
                         call.uses.front().isWritten;
  const llvm::SaveAndRestore<const Call*> writing(write_, isInPlace ? &call : nullptr);
  const bool needsProof = call.kernel && !call.device.is_meta() && !repeatsItself(op) &&
                          llvm::none_of(call.uses, std::mem_fn(&Use::isWritten));
  torch::jit::Stack arguments = needsProof ? top().vec() : torch::jit::Stack();
  const uint64_t collectives = collectivesOfThisThread();
  if (call.kernel)
    call.kernel->runFirst(run, stack);
  else
    run();
  if (!call.isCollective && collectivesOfThisThread() != collectives)
    noteCollective(call, /*isSmall=*/false);
  else if (needsProof && !noteRepeat(op, top(), call.kernel->runOn(std::move(arguments))))
    call.kernel = nullptr;
  addResults(call, top());
  if (!context_.tracker->hasMeter())
    evictAll();
}

Recorder::Call Recorder::beginCall(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                                   llvm::ArrayRef<c10::IValue> arguments) {
  const c10::FunctionSchema& schema = op.schema();
  Call call{.op = op, .isCollective = isCollective(schema)};
  bool hasOtherTensors = false;
  for (size_t i = 0; i < arguments.size(); ++i) {
    forEachTensor(arguments[i], [&](const at::Tensor& tensor) {
      hasOtherTensors |= !isPlain(tensor);
      if (!isPlain(tensor) || isNumber(tensor))
        return;
      addCachedCast(tensor);
      Slot& slot = slotOf(tensor);
      stopWatching(slot, tensor);
      call.tensors.push_back(tensor);
      call.uses.push_back({&slot, call.isCollective || writesTo(schema, i, arguments)});
    });
  }
  call.device = deviceOfCall(arguments, call.tensors);
  usesOtherDevice_ |= !call.device.is_cpu() && call.device != context_.device;
  // A write to an input makes another input, and so needs no copy of what it overwrites.
  const bool onlyWritesInputs =
      llvm::all_of(schema.returns(), [](auto& result) { return result.alias_info() != nullptr; }) &&
      llvm::none_of(call.uses, [](Use use) { return use.isWritten && use.slot->value; });
  if (!hasOtherTensors && !onlyWritesInputs && !isOnOtherStream(call.device) &&
      isRepeatable(op, keys, arguments)) {
    call.kernel = std::make_unique<KernelCall>(op, arguments, call.device);
    addOperands(call);
  }
  if (call.isCollective)
    noteCollective(call, !hasOtherTensors && isSmallCollective(schema, call.tensors));
  return call;
}

void Recorder::noteCollective(Call& call, bool isSmall) {
  call.kernel = nullptr;
  call.isCollective = hasCollective_ = true;
  hasLargeCollective_ |= !isSmall;
}

void Recorder::addOperands(Call& call) {
  for (const auto& [tensor, use] : llvm::zip(call.tensors, call.uses)) {
    Slot& slot = *use.slot;
    if (!slot.value) {
      const Snapshot::Guard guard = guardFor(tensor, isFromAten(call.op.schema()));
      const Data snapshot =
          call.reads.emplace_back(tensor.storage(), guard, context_.backwards).snapshot();
      if (!slot.input || values_[*slot.input] != snapshot)
        slot.input = addValue({}, snapshot);
    }
    call.kernel->operands.push_back({slot.value.value_or(slot.input.value_or(0)), Geometry(tensor),
                                     use.isWritten && !slot.value});
  }
}

void Recorder::addResults(Call& call, llvm::ArrayRef<c10::IValue> returned) {
  std::vector<at::Tensor> outputs;
  llvm::SmallVector<std::tuple<Slot*, at::Tensor, size_t>, 2> results;
  const auto add = [&](Slot& slot, const at::Tensor& tensor, size_t position) {
    if (llvm::none_of(results, [&](auto& result) { return std::get<0>(result) == &slot; }))
      results.emplace_back(&slot, tensor, position);
  };
  size_t position = 0;
  for (; position < call.uses.size(); ++position) {
    if (call.uses[position].isWritten &&
        (!call.kernel || !call.kernel->operands[position].needsCopy))
      add(*call.uses[position].slot, call.tensors[position], position);
  }
  forEachTensor(returned, [&](const at::Tensor& tensor) {
    if (isPlain(tensor) && slotOf(outputs.emplace_back(tensor)).index >= call.earlierSlots)
      add(slotOf(tensor), tensor, position);
    position += 1;
  });
  // A copy to the host may still be under way when the operator returns.
  if (!results.empty() && std::get<1>(results.front()).is_cpu() && !call.device.is_cpu())
    call.kernel = nullptr;

  const bool readsUnsteady = llvm::any_of(llvm::zip(call.tensors, call.uses), [](const auto& pair) {
    return std::get<1>(pair).slot->isUnsteady && std::get<0>(pair).is_floating_point();
  });
  const bool isUnsteady = readsUnsteady || (!call.device.is_meta() && roundsUnsteadily(call.op));
  for (const auto& [slot, tensor, place] : results) {
    slot->isFromCollective = call.isCollective;
    if (!call.kernel || (readsUnsteady && isChoice(call.op, tensor)) ||
        !slot->watch.start(slot->target())) {
      makeInput(*slot, call.name());
      continue;
    }
    slot->isUnsteady = isUnsteady;
    slot->value = addValue({bytesOf(tensor.storage()), tape_.operators.size()}, nullptr);
    call.kernel->results.push_back({*slot->value, Geometry(tensor), place});
  }
  if (call.kernel && !call.kernel->results.empty())
    addOperator(call, std::move(outputs));
}

void Recorder::addOperator(Call& call, std::vector<at::Tensor> outputs) {
  const std::optional<Kernel> work =
      kernelOf({call.op.schema(), call.kernel->arguments(), call.tensors, std::move(outputs)});
  Tape::Operator& op = tape_.operators.emplace_back(
      call.name(), work ? std::max<Microseconds>(kernelTime(context_.prices, *work), 1) : 1);
  for (const KernelCall::Operand& operand : call.kernel->operands)
    op.inputs.push_back(operand.value);
  kernels_->calls.push_back(std::move(call.kernel));
}

// Autograd saves a clone of what `mul_` and its like overwrite.
void Recorder::addClone(const Call& write, const at::Tensor& clone) {
  static const c10::OperatorHandle kClone =
      c10::Dispatcher::singleton().findSchemaOrThrow("aten::clone", "");
  const std::array<c10::IValue, 2> arguments{write.tensors.front(), c10::IValue()};
  Call call{.op = kClone,
            .tensors = {write.tensors.front()},
            .uses = {{write.uses.front().slot, false}},
            .device = write.device,
            .kernel = std::make_unique<KernelCall>(kClone, arguments, write.device),
            .earlierSlots = slots_.size()};
  call.kernel->operands.push_back(write.kernel->operands.front());
  call.kernel->operands.front().needsCopy = false;
  addResults(call, c10::IValue(clone));
}

// Autocast gives a second forward the casts of the weights that the first one made.
void Recorder::addCachedCast(const at::Tensor& tensor) {
  static const c10::OperatorHandle kCopy =
      c10::Dispatcher::singleton().findSchemaOrThrow("aten::_to_copy", "");
  if (!tensor.requires_grad() || slotsByStorage_.count(storageOf(tensor)))
    return;
  const at::Tensor cast(baseOf(tensor));
  const auto& node = cast.grad_fn();
  if (!node || !engine::isCastOfLeaf(*node) || cast._version() > 0)
    return;
  const at::Tensor& weight = engine::leafOf(*node->next_edge(0).function);
  if (!isPlain(weight) || weight.device() != cast.device() ||
      !Snapshot::isUnchangedSince(weight.storage(), node->sequence_nr()))
    return;
  const c10::IValue none;
  const std::array<c10::IValue, 7> arguments{weight, cast.scalar_type(), none, none, none, false,
                                             none};
  Call call{.op = kCopy,
            .tensors = {weight},
            .uses = {{&slotOf(weight), false}},
            .device = weight.device(),
            .kernel = std::make_unique<KernelCall>(kCopy, arguments, weight.device()),
            .earlierSlots = slots_.size()};
  addOperands(call);
  addResults(call, c10::IValue(cast));
}

Recorder::Slot& Recorder::slotOf(const at::Tensor& tensor) {
  Slot*& slot = slotsByStorage_[storageOf(tensor)];
  if (!slot)
    slot = &slots_.emplace_back(slots_.size(), tensor.storage().getWeakStorageImpl());
  return *slot;
}

// A custom function gives its name to what its own kernels have made. torch's nodes end in a digit.
void Recorder::stopWatching(Slot& slot, const at::Tensor& tensor) {
  if (slot.watch.stop(*storageOf(tensor)))
    makeInput(slot, "");
  if (slot.value || !slot.obstacle.empty())
    return;
  nodes_.endNow();
  if (const auto& node = baseOf(tensor).grad_fn(); node && nodes_.holds(*node)) {
    const std::string name = node->name();
    if (llvm::StringRef function = name; function.consume_back("Backward"))
      slot.obstacle = function.str();
  }
}

void Recorder::makeInput(Slot& slot, std::string obstacle) {
  slot.value.reset();
  slot.isUnsteady = false;
  slot.obstacle = std::move(obstacle);
  hold(slot);
  slot.nested = 0;
}

ValueId Recorder::addValue(Tape::Value value, Data data) {
  tape_.values.push_back(value);
  values_.push_back(std::move(data));
  return values_.size() - 1;
}

Snapshot::Guard Recorder::guardFor(const at::Tensor& tensor, bool isAten) {
  using Guard = Snapshot::Guard;
  const c10::Storage& storage = tensor.storage();
  const bool isSmall = storage.nbytes() <= kFewBytes;
  // numpy, a mapped file or another process may write to a storage that torch cannot resize.
  const bool isShared = !storage.resizable();
  const WeightIndex::Entry* weight = context_.weights->find(storage);
  if (!weight) {
    inputBytes_ = inputBytes_ > 0 ? inputBytes_ : bytesOf(storage);
    if (isShared)
      return Guard::Copy;
    // A library's operator may read weights that are no parameters, as quantization's scales.
    return isAten || tensor.requires_grad() ? Guard::Pointers : Guard::Operators;
  }
  if (weights_.insert(weight))
    kernels_->weights.emplace_back(baseOf(tensor));
  if (isSmall)
    return isShared || weight->isBuffer ? Guard::Copy : Guard::Operators;
  return baseOf(tensor).requires_grad() ? Guard::OperatorsUntilBackward : Guard::Operators;
}

bool Recorder::isOnOtherStream(c10::Device device) const {
  return stream_ && device == context_.device && currentStream(device) != *stream_;
}

SavedTensor::Reference Recorder::save(const at::Tensor& tensor) {
  SavedTensor::Reference reference;
  const bool isWeight = (tensor.requires_grad() && tensor.is_leaf()) ||
                        (isPlain(tensor) && context_.weights->find(tensor.storage()));
  if (!isWeight && isPlain(tensor) && !isOnOtherStream(tensor.device())) {
    if (write_ && !slotsByStorage_.count(storageOf(tensor)) && !isNumber(tensor) &&
        tensor.sizes() == write_->tensors.front().sizes())
      addClone(*write_, tensor);
    reference = {saveStorage(tensor, openNested_.empty() ? 0 : openNested_.back().first),
                 Geometry(tensor)};
  } else if (!isWeight) {
    reference.storage = std::make_shared<SavedStorage>();
    reference.storage->data = std::make_shared<at::Tensor>(withoutHistory(tensor));
    Slot& slot = slots_.emplace_back(slots_.size());
    slot.obstacle = isPlain(tensor) ? "work on another stream" : "a sparse or subclassed tensor";
    slot.saved = reference.storage;
  }
  if (isCheckpoint()) {
    saved_.emplace_back(reference.storage);
    kernels_->saved.push_back({.geometry = reference.geometry});
  }
  return reference;
}

void Recorder::noteAssignment(const at::Tensor& tensor, const at::Tensor& data) {
  const Slot* slot = isPlain(tensor) ? slotsByStorage_.lookup(storageOf(tensor)) : nullptr;
  if (const std::shared_ptr<SavedStorage> saved = slot ? slot->saved.lock() : nullptr)
    saved->assigned.emplace_back(tensor.unsafeGetTensorImpl(), data.tensor_data());
}

std::shared_ptr<SavedStorage> Recorder::saveStorage(const at::Tensor& tensor, size_t nested) {
  Slot& slot = slotOf(tensor);
  std::shared_ptr<SavedStorage> saved = slot.saved.lock();
  if (!saved) {
    slot.saved = saved = std::make_shared<SavedStorage>();
    slot.nested = nested;
    saved->nestedInputs = nested > 0 ? openNested_.back().second : nullptr;
  } else if (slot.nested != nested) {
    slot.nested = 0;
  }
  hold(slot);
  return saved;
}

void Recorder::hold(Slot& slot) {
  if (const auto saved = slot.saved.lock(); saved && !saved->data) {
    saved->data = std::make_shared<Snapshot>(c10::Storage(slot.storage.lock()));
    holding_.push_back(&slot);
  }
}

void Recorder::beginNested(at::TensorList inputs) {
  auto held = std::make_shared<std::vector<std::shared_ptr<SavedStorage>>>();
  for (const at::Tensor& input : inputs) {
    if (isPlain(input) && slotOf(input).value)
      held->push_back(saveStorage(input, 0));
  }
  openNested_.emplace_back(++nestedCount_, std::move(held));
}

void Recorder::endNested() {
  const size_t nested = openNested_.back().first;
  openNested_.pop_back();
  std::erase_if(holding_, [&](Slot* slot) { return slot->nested == nested && evict(*slot); });
}

bool Recorder::evictAll() {
  const size_t evicted = std::erase_if(holding_, [&](Slot* slot) { return evict(*slot); });
  hasEvicted_ |= evicted > 0;
  return evicted > 0;
}

bool Recorder::evict(Slot& slot) {
  const std::shared_ptr<SavedStorage> saved = slot.saved.lock();
  if (!saved || !saved->data || !slot.value || slot.watch.wasTaken(slot.target()))
    return false;
  saved->data = nullptr;
  saved->recompute = [this, &slot] {
    Values values = values_;
    replay(tape_, {slot.value.value()}, values, [&](uint32_t op) { kernels_->run(op, values); });
    return values[slot.value.value()];
  };
  return true;
}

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

  const int64_t keptBytes = findObstacles();
  int64_t savedBytes = tape_.obstacleBytes;
  for (const Tape::Value& value : tape_.values)
    savedBytes += value.isSaved ? value.bytes : 0;
  const int64_t notable = std::max<int64_t>(savedBytes / kNotableShare, kFewBytes);
  tape_.canRerun = isCheckpoint() && (hasLargeCollective_ || keptBytes > notable);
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

int64_t Recorder::findObstacles() {
  int64_t ofOthers = 0;
  llvm::SmallSetVector<llvm::StringRef, 4> names;
  bool hasUnnamed = false;
  for (const Slot& slot : slots_) {
    const int64_t bytes = bytesHeldOnlyHere(slot);
    tape_.obstacleBytes = std::min(tape_.obstacleBytes + bytes, kMaxSegmentBytes);
    ofOthers += slot.isFromCollective ? 0 : bytes;
    if (bytes > 0 && !slot.obstacle.empty())
      names.insert(slot.obstacle);
    hasUnnamed |= slot.obstacle.empty() && std::cmp_greater(bytes, kFewBytes / 64);
  }
  for (const llvm::StringRef name : names)
    tape_.obstacles.push_back(name.str());
  if (hasUnnamed && names.empty())
    tape_.obstacles.emplace_back("a tensor that no recorded operator made");
  return ofOthers;
}

std::string Recorder::nameFromWeights() const {
  std::optional<llvm::StringRef> common;
  for (const WeightIndex::Entry* weight : weights_)
    common = commonModule(common.value_or(ownerOf(weight->name)), ownerOf(weight->name));
  return common.value_or("").str();
}

} // namespace gradplan
