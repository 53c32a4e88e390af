#include "planner/trace/activations.h"

#include "planner/ir/parameter.h"

#include <ATen/core/dispatch/Dispatcher.h>

namespace gradplan {
namespace {

const c10::StorageImpl* storageOf(const at::Tensor& tensor) {
  return tensor.defined() && tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl()
                                                  : nullptr;
}

/// Batch normalization updates its running statistics, though its schema does not say so.
bool writesTo(const c10::FunctionSchema& schema, size_t index,
              c10::ArrayRef<const c10::IValue> inputs) {
  const c10::Argument& argument = schema.arguments()[index];
  if (argument.alias_info() && argument.alias_info()->isWrite())
    return true;
  const std::optional<int> training = argument.name().starts_with("running_")
                                          ? schema.argumentIndexWithName("training")
                                          : std::nullopt;
  return training && inputs[*training].isBool() && inputs[*training].toBool();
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
    if (!writesTo(op->schema(), i, call.inputs()))
      continue;
    forEachTensor(call.inputs()[i], [&](const at::Tensor& tensor) {
      if (const auto position = positions_.find(storageOf(tensor)); position != positions_.end())
        blocks_[position->second].isWritten = true;
    });
  }
}

bool Activations::knows(const at::Tensor& tensor) const {
  return positions_.count(storageOf(tensor)) > 0;
}

std::vector<const c10::StorageImpl*> Activations::changed() const {
  std::vector<const c10::StorageImpl*> all;
  for (const Block& block : blocks_) {
    if (block.isWritten && !block.isNew && !block.storage.expired())
      all.push_back(block.storage._unsafe_get_target());
  }
  return all;
}

bool Activations::anyOutlives(at::TensorList outputs) const {
  return llvm::any_of(blocks_, [&](const Block& block) {
    return block.bytes > 0 && !block.storage.expired() &&
           !llvm::is_contained(llvm::map_range(outputs, storageOf),
                               block.storage._unsafe_get_target());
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
