#pragma once

#include "gradplan/export.h"

#include <torch/csrc/jit/api/module.h>

#include <memory>
#include <string>
#include <vector>

namespace torch::jit {
struct Code;
} // namespace torch::jit

namespace gradplan {

/// A TorchScript module, some of whose submodules run under `checkpoint`. An archive cannot carry
/// the checkpoints that a model had in Python, so this puts them back. It shares the parameters.
class GRADPLAN_API CheckpointedScript : public torch::jit::Module {
public:
  /// A pattern is a submodule's name, in which `*` stands for any text without a dot: `blocks.*`.
  /// Throws for one that names nothing that `forward` calls.
  CheckpointedScript(const torch::jit::Module& module, const std::vector<std::string>& patterns);

  c10::IValue forward(std::vector<c10::IValue> inputs) const;

private:
  std::shared_ptr<torch::jit::Code> code_;
};

} // namespace gradplan
