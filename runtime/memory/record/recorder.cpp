#include "runtime/memory/record/recorder.h"

#include "planner/cost/devices.h"
#include "planner/trace/profile/kernel_work.h"
#include "planner/trace/values.h"
#include "runtime/c10d/collective_tap.h"
#include "runtime/device/streams.h"
#include "runtime/memory/record/operator_traits.h"

#include <llvm/ADT/ScopeExit.h>
#include <llvm/Support/SaveAndRestore.h>

namespace gradplan {
namespace {

int64_t bytesOf(const c10::Storage& storage) {
  return static_cast<int64_t>(std::min<size_t>(storage.nbytes(), kMaxSegmentBytes));
}

} // namespace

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
  for (const c10::IValue& value : returned) {
    forEachTensor(value, [&](const at::Tensor& tensor) {
      if (isPlain(tensor) && slotOf(outputs.emplace_back(tensor)).index >= call.earlierSlots)
        add(slotOf(tensor), tensor, position);
      position += 1;
    });
  }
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

Recorder::Slot& Recorder::slotOf(const at::Tensor& tensor) {
  Slot*& slot = slotsByStorage_[tensor.storage().unsafeGetStorageImpl()];
  if (!slot)
    slot = &slots_.emplace_back(slots_.size(), tensor.storage().getWeakStorageImpl());
  return *slot;
}

// A custom function gives its name to what its own kernels have made. torch's nodes end in a digit.
void Recorder::stopWatching(Slot& slot, const at::Tensor& tensor) {
  if (slot.watch.stop(*tensor.storage().unsafeGetStorageImpl()))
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
    if (write_ && !slotsByStorage_.count(tensor.storage().unsafeGetStorageImpl()) &&
        !isNumber(tensor) && tensor.sizes() == write_->tensors.front().sizes())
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
  const Slot* slot =
      isPlain(tensor) ? slotsByStorage_.lookup(tensor.storage().unsafeGetStorageImpl()) : nullptr;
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
    replay(tape_, *kernels_, {slot.value.value()}, values);
    return values[slot.value.value()];
  };
  return true;
}

} // namespace gradplan
