#pragma once

#include "planner/ir/parameter.h"

#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>
#include <llvm/ADT/DenseMap.h>
#include <llvm/ADT/DenseSet.h>
#include <llvm/ADT/SetVector.h>

#include <string>
#include <vector>

namespace gradplan {

/// Tracers record leaf tensors by address, so that one trace can serve several models.
using Leaf = const c10::TensorImpl*;
using Leaves = llvm::SetVector<Leaf>;

/// Adds the trainable leaves among an operator's inputs.
void collectLeaves(const at::RecordFunction& call, Leaves& leaves);

/// Adds the others that have no history, among which are the frozen parameters.
void collectConstants(const at::RecordFunction& call, Leaves& constants);

/// The type that autograd gives this parameter's gradient.
at::ScalarType gradientType(const at::Tensor& parameter);

/// `Opaque` where a plain all-reduce cannot average the gradient.
DType dtypeOf(const at::Tensor& parameter);

/// The live parameters that a Graph is about.
class Model {
public:
  /// A tensor that is listed again gets an alias.
  explicit Model(llvm::ArrayRef<std::pair<std::string, at::Tensor>> parameters);

  /// Gives the id to another tensor. With `size()`, it adds one.
  void put(ParameterId id, std::string name, const at::Tensor& tensor);
  /// Gives it to a frozen stand-in of the same shape, which has one element of memory.
  void release(ParameterId id);
  bool isReleased(ParameterId id) const { return released_.contains(id); }
  void rename(ParameterId id, std::string name) { names_[id] = {std::move(name)}; }

  size_t size() const { return tensors_.size(); }
  const at::Tensor& tensor(ParameterId id) const { return tensors_[id]; }
  /// Without those that were released.
  std::vector<at::Tensor> tensors() const;
  /// That of the first parameter.
  c10::Device device() const { return tensors_.empty() ? c10::kCPU : tensors_.front().device(); }
  /// For messages, so with control characters spelled out.
  std::string name(ParameterId id) const;

  std::optional<ParameterId> find(Leaf leaf) const;
  std::optional<ParameterId> find(const at::Tensor& tensor) const {
    return find(tensor.unsafeGetTensorImpl());
  }
  /// Takes leaves or tensors, and leaves out those of other models.
  ParameterIds findAll(const auto& leaves) const {
    ParameterIds ids;
    for (const auto& leaf : leaves) {
      if (const auto id = find(leaf))
        ids.push_back(*id);
    }
    return ids;
  }
  std::vector<at::Tensor> tensors(const ParameterIds& ids) const;

  /// The innermost module that holds them all.
  std::string commonOwner(llvm::ArrayRef<ParameterId> ids) const;

  /// The parameters as they are now.
  std::vector<Parameter> describe() const;

private:
  std::vector<at::Tensor> tensors_;
  std::vector<std::vector<std::string>> names_;
  llvm::DenseMap<Leaf, ParameterId> ids_;
  llvm::DenseSet<ParameterId> released_;
};

} // namespace gradplan
