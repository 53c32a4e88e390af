#include "planner/trace/values.h"

#include <llvm/ADT/StringRef.h>

namespace gradplan {

void forEachTensor(llvm::ArrayRef<c10::IValue> values,
                   llvm::function_ref<void(const at::Tensor&)> visit) {
  const auto visitAll = [&](c10::ArrayRef<c10::IValue> items) {
    forEachTensor(llvm::ArrayRef<c10::IValue>(items.begin(), items.end()), visit);
  };
  for (const c10::IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) {
      visit(value.toTensor());
    } else if (value.isList()) {
      visitAll(value.toListRef());
    } else if (value.isTuple()) {
      visitAll(value.toTupleRef().elements());
    } else if (value.isGenericDict()) {
      for (const auto& entry : value.toGenericDict())
        forEachTensor(entry.value(), visit);
    }
  }
}

std::vector<at::Tensor> tensorsIn(const c10::IValue& value) {
  std::vector<at::Tensor> tensors;
  forEachTensor(value, [&](const at::Tensor& tensor) { tensors.push_back(tensor); });
  return tensors;
}

// Batch normalization updates its running statistics, though its schema does not say so.
bool writesTo(const c10::FunctionSchema& schema, size_t index,
              llvm::ArrayRef<c10::IValue> arguments) {
  const c10::Argument& argument = schema.arguments()[index];
  if (argument.alias_info() && argument.alias_info()->isWrite())
    return true;
  if (!argument.name().starts_with("running_"))
    return false;
  const std::optional<int> training = schema.argumentIndexWithName("training");
  if (!training)
    return llvm::StringRef(schema.name()).contains("_stats");
  return arguments.empty() || (arguments[*training].isBool() && arguments[*training].toBool());
}

c10::IValue mapTensors(const c10::IValue& value,
                       llvm::function_ref<at::Tensor(const at::Tensor&)> replace) {
  if (value.isTensor() && value.toTensor().defined())
    return replace(value.toTensor());
  if (value.isList() && !value.isIntList()) {
    c10::impl::GenericList list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i)
      list.set(i, mapTensors(list.get(i), replace));
    return list;
  }
  if (value.isTuple()) {
    std::vector<c10::IValue> items = value.toTupleRef().elements().vec();
    for (c10::IValue& item : items)
      item = mapTensors(item, replace);
    return c10::ivalue::Tuple::createNamed(std::move(items), value.toTupleRef().type());
  }
  if (value.isGenericDict()) {
    c10::impl::GenericDict dictionary = value.toGenericDict().copy();
    for (const auto& entry : dictionary)
      entry.setValue(mapTensors(entry.value(), replace));
    return dictionary;
  }
  return value;
}

} // namespace gradplan
