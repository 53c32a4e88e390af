// Copies that torch makes out of the recorder's sight, and that the tape can make again.

#include "runtime/memory/record/recorder.h"

namespace gradplan {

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
  if (!tensor.requires_grad() || slotsByStorage_.count(tensor.storage().unsafeGetStorageImpl()))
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

} // namespace gradplan
