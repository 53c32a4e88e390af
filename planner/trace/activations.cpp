#include "planner/trace/activations.h"

#include "planner/ir/parameter.h"

namespace gradplan {

void Activations::note(const c10::IValue& value, bool isNew) {
  forEachTensor(value, [&](const at::Tensor& tensor) {
    if (!tensor.has_storage() || !known_.insert(tensor.storage().unsafeGetStorageImpl()).second)
      return;
    // Asking a symbolic size for its value would take the GIL.
    const c10::SymInt size = tensor.storage().sym_nbytes();
    const int64_t bytes = size.is_heap_allocated() ? 0 : size.as_int_unchecked();
    blocks_.push_back({tensor.storage().getWeakStorageImpl(), isNew ? bytes : 0});
  });
}

void Activations::noteInputs(const at::RecordFunction& call) {
  for (const c10::IValue& input : call.inputs())
    note(input, /*isNew=*/false);
}

void Activations::noteOutputs(const at::RecordFunction& call) {
  for (const c10::IValue& output : call.outputs())
    note(output, /*isNew=*/true);
}

void Activations::weigh(bool holdsOutput) {
  if (std::exchange(weighed_, blocks_.size()) == blocks_.size())
    return;
  bytes_ = 0;
  for (const Block& block : llvm::reverse(blocks_)) {
    if (block.bytes > 0 && !block.storage.expired() && !std::exchange(holdsOutput, false))
      bytes_ = std::min(bytes_ + block.bytes, kMaxSegmentBytes);
  }
}

} // namespace gradplan
