#pragma once

#include "planner/ir/schedule.h"

// Sentences on a memory budget, for a plan and for a live run.

namespace gradplan {

/// A segment's name, and why it runs as it does.
using NamedChoice = std::pair<std::string, CheckpointReason>;

/// In the order of the forward.
std::vector<NamedChoice> namedChoices(const Findings& findings, const BudgetPlan& plan);

/// With the names folded.
std::vector<std::pair<CheckpointReason, std::vector<std::string>>>
groupByReason(llvm::ArrayRef<NamedChoice> choices);

llvm::StringRef describe(CheckpointReason reason);
std::string budgetInWords(int64_t bytes, llvm::ArrayRef<NamedChoice> choices);
std::string unmetBudgetInWords(int64_t bytes, int64_t least, bool hasSegments);

} // namespace gradplan
