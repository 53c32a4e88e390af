#include "runtime/api/module_parameters.h"

#include "planner/ir/text/printable.h"

#include <llvm/ADT/DenseSet.h>
#include <llvm/ADT/StringExtras.h>
#include <llvm/ADT/StringMap.h>
#include <llvm/Support/xxhash.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

namespace gradplan {

void ModuleParameters::refresh() {
  const std::optional<NamedTensors> listed = lister ? lister() : std::nullopt;
  if (!listed)
    return;
  unknown_.clear();
  presentNames_.assign(model_.size(), "");
  llvm::DenseSet<Leaf> seen;
  for (const auto& [name, tensor] : *listed) {
    if (!seen.insert(tensor.unsafeGetTensorImpl()).second)
      continue;
    if (const std::optional<ParameterId> id = model_.find(tensor))
      presentNames_[*id] = name;
    else
      unknown_.push_back({name, decltype(Unknown::tensor)(tensor.getIntrusivePtr())});
  }
}

std::vector<ModuleParameters::Trainable> ModuleParameters::trainable() const {
  std::vector<Trainable> found;
  for (const Unknown& unknown : unknown_) {
    at::Tensor tensor(unknown.tensor.lock());
    if (tensor.defined() && tensor.requires_grad() && tensor.is_leaf())
      found.push_back({unknown.name, std::move(tensor)});
  }
  llvm::StringMap<ParameterId> ids;
  for (ParameterId id = 0; id < model_.size() && !found.empty(); ++id)
    ids[model_.name(id)] = id;
  for (Trainable& late : found) {
    if (const auto namesake = ids.find(printable(late.name)); namesake != ids.end()) {
      late.displaces = !presentNames_[namesake->second].empty();
      late.replaces = late.displaces ? std::nullopt : std::optional(namesake->second);
    }
  }
  return found;
}

std::optional<uint64_t> ModuleParameters::keyOf(const Trainable& late, uint64_t namesDigest) const {
  const at::Tensor& tensor = late.tensor;
  if (dtypeOf(tensor) == DType::Opaque || tensor.device().type() != model_.device().type())
    return std::nullopt;
  uint64_t key = digest(llvm::xxHash64(late.name) + (late.displaces ? namesDigest : 0));
  key = digest(key + static_cast<uint64_t>(gradientType(tensor)));
  for (const int64_t size : tensor.sizes())
    key = digest(key + size);
  return key;
}

std::vector<LateParameter> ModuleParameters::list() const {
  const std::vector<Trainable> found = trainable();
  const uint64_t namesDigest = found.empty() ? 0 : llvm::xxHash64(llvm::join(presentNames_, "\n"));
  std::vector<LateParameter> all;
  for (const Trainable& late : found) {
    // Only a graph keeps an accumulator alive.
    const auto accumulator = torch::autograd::impl::try_get_grad_accumulator(late.tensor);
    all.push_back({.name = printable(late.name),
                   .key = keyOf(late, namesDigest),
                   .hasGradient = late.tensor.grad().defined(),
                   .isInGraph = static_cast<bool>(accumulator),
                   .replacesTrained = late.replaces && replica_.hasTrained(*late.replaces)});
  }
  return all;
}

void ModuleParameters::adopt(llvm::ArrayRef<size_t> chosen) {
  const std::vector<Trainable> found = trainable();
  // A plan needs each name once. The key has shown that all ranks have these.
  if (llvm::any_of(chosen, [&](size_t place) { return found.at(place).displaces; })) {
    for (ParameterId id = 0; id < model_.size(); ++id)
      model_.rename(id, presentNames_[id].empty() ? c10::str("dropped#", id) : presentNames_[id]);
  }
  ParameterIds ids;
  for (const size_t place : chosen) {
    const Trainable& late = found.at(place);
    ids.push_back(late.replaces.value_or(model_.size()));
    model_.put(ids.back(), late.name, late.tensor);
    presentNames_.resize(model_.size());
    presentNames_[ids.back()] = late.name;
  }
  std::erase_if(unknown_, [&](const Unknown& unknown) {
    return model_.find(unknown.tensor._unsafe_get_target()).has_value();
  });
  afterChange_(ids);
}

// One that has only left the module may still train, or come back. As under DDP, those that were
// wrapped are always kept.
bool ModuleParameters::isDeleted(ParameterId id) const {
  namespace autograd = torch::autograd::impl;
  if (!isAdopted(id) || model_.isReleased(id))
    return false;
  // The model, its `Gradient` and its accumulator hold it.
  const at::Tensor& tensor = model_.tensor(id);
  return autograd::is_tensor_stealable(tensor, autograd::try_get_grad_accumulator(tensor) ? 3 : 2);
}

void ModuleParameters::release(const ParameterIds& ids) {
  for (const ParameterId id : ids)
    model_.release(id);
  afterChange_(ids);
}

} // namespace gradplan
