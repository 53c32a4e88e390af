#include "planner/trace/model.h"

#include "planner/ir/graph.h"
#include "planner/ir/text/printable.h"
#include "planner/trace/values.h"

namespace gradplan {

void collectLeaves(const at::RecordFunction& call, Leaves& leaves) {
  for (const c10::IValue& input : call.inputs()) {
    forEachTensor(input, [&](const at::Tensor& tensor) {
      if (tensor.requires_grad() && tensor.is_leaf())
        leaves.insert(tensor.unsafeGetTensorImpl());
    });
  }
}

void collectConstants(const at::RecordFunction& call, Leaves& constants) {
  for (const c10::IValue& input : call.inputs()) {
    forEachTensor(input, [&](const at::Tensor& tensor) {
      if (!tensor.requires_grad())
        constants.insert(tensor.unsafeGetTensorImpl());
    });
  }
}

at::ScalarType gradientType(const at::Tensor& parameter) {
  if (!parameter.requires_grad())
    return parameter.scalar_type();
  return parameter.grad_dtype().value_or(parameter.scalar_type());
}

DType dtypeOf(const at::Tensor& parameter) {
  if (parameter.layout() != at::kStrided || parameter.is_nested())
    return DType::Opaque;
  switch (gradientType(parameter)) {
  case at::kHalf:
    return DType::F16;
  case at::kBFloat16:
    return DType::BF16;
  case at::kFloat:
    return DType::F32;
  case at::kDouble:
    return DType::F64;
  case at::kComplexHalf:
    return DType::C32;
  case at::kComplexFloat:
    return DType::C64;
  case at::kComplexDouble:
    return DType::C128;
  default:
    return DType::Opaque;
  }
}

Model::Model(llvm::ArrayRef<std::pair<std::string, at::Tensor>> parameters) {
  for (const auto& [name, tensor] : parameters) {
    const auto [entry, isNew] = ids_.try_emplace(tensor.unsafeGetTensorImpl(), tensors_.size());
    if (isNew) {
      tensors_.push_back(tensor);
      names_.emplace_back();
    }
    names_[entry->second].push_back(name);
  }
}

void Model::put(ParameterId id, std::string name, const at::Tensor& tensor) {
  if (id == size()) {
    tensors_.emplace_back();
    names_.emplace_back();
  }
  ids_.erase(std::exchange(tensors_[id], tensor).unsafeGetTensorImpl());
  ids_[tensor.unsafeGetTensorImpl()] = id;
  for (auto& names : names_) // A weight may have been untied.
    std::erase(names, name);
  rename(id, std::move(name));
  released_.erase(id);
}

void Model::release(ParameterId id) {
  const at::Tensor& old = tensors_[id];
  put(id, names_[id].front(), old.new_zeros({}).expand(old.sizes()));
  released_.insert(id);
}

std::vector<at::Tensor> Model::tensors() const {
  std::vector<at::Tensor> held;
  for (ParameterId id = 0; id < size(); ++id) {
    if (!isReleased(id))
      held.push_back(tensors_[id]);
  }
  return held;
}

std::string Model::name(ParameterId id) const {
  return printable(names_[id].front());
}

std::optional<ParameterId> Model::find(Leaf leaf) const {
  const auto found = ids_.find(leaf);
  return found == ids_.end() ? std::nullopt : std::optional(found->second);
}

std::vector<at::Tensor> Model::tensors(const ParameterIds& ids) const {
  const auto chosen = llvm::map_range(ids, [&](ParameterId id) { return tensors_[id]; });
  return {chosen.begin(), chosen.end()};
}

std::string Model::commonOwner(llvm::ArrayRef<ParameterId> ids) const {
  std::optional<llvm::StringRef> common;
  for (const ParameterId id : ids) {
    const llvm::StringRef owner = ownerOf(names_[id].front());
    common = commonModule(common.value_or(owner), owner);
  }
  return common.value_or("").str();
}

std::vector<Parameter> Model::describe() const {
  std::vector<Parameter> parameters;
  llvm::SmallVector<c10::Device> devices;
  for (ParameterId id = 0; id < size(); ++id) {
    const at::Tensor& tensor = tensors_[id];
    if (!llvm::is_contained(devices, tensor.device()))
      devices.push_back(tensor.device());
    const DType dtype = dtypeOf(tensor);
    parameters.push_back({
        .name = names_[id].front(),
        .dtype = dtype,
        .shape = {tensor.sizes().begin(), tensor.sizes().end()},
        .device = static_cast<uint32_t>(llvm::find(devices, tensor.device()) - devices.begin()),
        .frozen = !tensor.requires_grad() || dtype == DType::Opaque,
        .aliases = {std::next(names_[id].begin()), names_[id].end()},
    });
  }
  return parameters;
}

} // namespace gradplan
