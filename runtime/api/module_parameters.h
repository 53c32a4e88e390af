#pragma once

#include "gradplan/data_parallel.h"
#include "planner/trace/model.h"
#include "runtime/protocol/replica.h"

namespace gradplan {

/// Compares the parameters that a module has now with those of its wrapper's model, and brings the
/// late ones into the model. The coordinator's lock guards it.
class ModuleParameters final : public LateParameters {
public:
  /// Takes the ids that stand for other tensors: all of them adopted, or all released.
  using AfterChange = std::function<void(const ParameterIds&)>;

  ModuleParameters(Model& model, const Replica& replica, AfterChange afterChange)
      : model_(model), replica_(replica), afterChange_(std::move(afterChange)) {}

  /// May be empty.
  ParameterLister lister;
  /// Asks the lister, which may throw. So it is no part of a round's collectives.
  void refresh();

  bool isAdopted(ParameterId id) const { return id >= wrapped_; }

private:
  /// A parameter of the module's that the model lacks. It may be frozen, or deleted since.
  struct Unknown {
    std::string name;
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
  };

  struct Trainable {
    std::string name;
    at::Tensor tensor;
    /// The model's parameter of that name, if the module has dropped it.
    std::optional<ParameterId> replaces;
    /// The module has kept that one under another name, as when a layer is inserted in a list.
    bool displaces = false;
  };

  std::vector<LateParameter> list() const override;
  void adopt(llvm::ArrayRef<size_t> chosen) override;
  bool isDeleted(ParameterId id) const override;
  void release(const ParameterIds& ids) override;

  std::vector<Trainable> trainable() const;
  std::optional<uint64_t> keyOf(const Trainable& late, uint64_t namesDigest) const;

  Model& model_;
  const Replica& replica_;
  AfterChange afterChange_;
  size_t wrapped_ = model_.size();
  std::vector<Unknown> unknown_;
  /// What the module now calls each of the model's parameters. Empty if it has dropped it.
  std::vector<std::string> presentNames_;
};

} // namespace gradplan
