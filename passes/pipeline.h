#pragma once

#include "passes/passes.h"

namespace gradplan {

/// Exactly one of `analyze` and `decide` is set.
struct Pass {
  llvm::StringRef name;
  llvm::StringRef summary;
  void (*analyze)(const Graph&, Findings&) = nullptr;
  void (*decide)(const Findings&, const PlanOptions&, Program&) = nullptr;
};

/// A list of passes. The verifier runs after each, and a failure names the pass.
class Pipeline {
public:
  explicit Pipeline(std::vector<Pass> passes) : passes_(std::move(passes)) {}

  /// Every pass, in the order in which the runtime uses them.
  static Pipeline standard();
  static llvm::Expected<Pipeline> named(llvm::ArrayRef<std::string> names);

  llvm::ArrayRef<Pass> passes() const { return passes_; }

  /// Runs the analyses on one rank's trace.
  llvm::Expected<Findings> analyze(const Graph& graph) const;

  /// Merges the ranks' findings, and runs the decisions on the result. They add to `start`.
  /// Gradients that they leave out are reduced late.
  llvm::Expected<Schedule> decide(llvm::ArrayRef<Findings> ranks, const PlanOptions& options,
                                  Program start = {}) const;

private:
  std::vector<Pass> passes_;
};

} // namespace gradplan
