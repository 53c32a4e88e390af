#include "planner/trace/activations.h"

#include "planner/ir/parameter.h"

#include <ATen/core/dispatch/Dispatcher.h>

namespace gradplan {
namespace {

const c10::StorageImpl* storageOf(const at::Tensor& tensor) {
  return tensor.defined() && tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl()
                                                  : nullptr;
}

} // namespace

void Activations::note(const c10::IValue& value, bool isNew) {
  forEachTensor(value, [&](const at::Tensor& tensor) {
    if (!tensor.has_storage() || !positions_.try_emplace(storageOf(tensor), blocks_.size()).second)
      return;
    // Asking a symbolic size for its value would take the GIL.
    const c10::SymInt size = tensor.storage().sym_nbytes();
    const int64_t bytes = size.is_heap_allocated() ? 0 : size.as_int_unchecked();
    blocks_.push_back({tensor.storage().getWeakStorageImpl(), isNew ? bytes : 0, isNew});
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

void Activations::noteWrites(const at::RecordFunction& call) {
  const std::optional<c10::OperatorName> name = call.operator_name();
  const auto op = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
  if (!op || op->schema().arguments().size() != call.inputs().size())
    return;
  for (size_t i = 0; i < call.inputs().size(); ++i) {
    if (!writesTo(op->schema(), i,
                  llvm::ArrayRef<c10::IValue>(call.inputs().begin(), call.inputs().end())))
      continue;
    forEachTensor(call.inputs()[i], [&](const at::Tensor& tensor) {
      if (const auto position = positions_.find(storageOf(tensor)); position != positions_.end())
        blocks_[position->second].isWritten = true;
    });
  }
}

bool Activations::changesState() const {
  return llvm::any_of(blocks_, [](const Block& block) {
    return block.isWritten && !block.isNew && !block.storage.expired();
  });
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
