#pragma once

#include "planner/ir/prediction.h"
#include "planner/ir/schedule.h"

// Sentences on a memory budget, for a plan and for a live run.

namespace gradplan {

/// How one call of a segment runs, and why.
struct NamedChoice {
  std::string name;
  CheckpointReason reason = CheckpointReason::Fits;
  /// Of its saved tensors that can be replayed: how many it keeps, and how many there are.
  size_t kept = 0;
  size_t saved = 0;
  /// What cannot be replayed.
  std::vector<std::string> obstacles;
};

NamedChoice nameChoice(const Findings& findings, const CheckpointChoice& choice);
/// In the order of the forward.
std::vector<NamedChoice> namedChoices(const Findings& findings, const BudgetPlan& plan);

/// Each description, with the folded names of those that it fits.
std::vector<std::pair<std::string, std::vector<std::string>>>
groupChoices(llvm::ArrayRef<NamedChoice> choices);

std::string describe(const NamedChoice& choice);
std::string budgetInWords(int64_t bytes, llvm::ArrayRef<NamedChoice> choices);
/// Given what holds the memory at the least peak, it also says that, and what to change.
std::string unmetBudgetInWords(int64_t bytes, int64_t least, bool hasSegments,
                               const MemoryParts& parts = {}, Stage stage = Stage::Backward);
/// Whichever of the two is true of a plan.
std::string describe(const Findings& findings, const BudgetPlan& plan, const MemoryPoint& peak);

struct NamedSaving {
  Saving kind = Saving::ChunkedLoss;
  /// As the file spells it, and in sentences.
  llvm::StringRef reason;
  std::string why;
  /// The gradients that it leaves without a bucket.
  ParameterIds parameters;
};

std::vector<NamedSaving> namedSavings(const Findings& findings, const Program& program);

} // namespace gradplan
