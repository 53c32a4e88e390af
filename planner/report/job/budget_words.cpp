#include "planner/report/job/budget_words.h"

#include "planner/ir/error.h"
#include "planner/report/names.h"
#include "planner/report/words.h"

namespace gradplan {

std::vector<NamedChoice> namedChoices(const Findings& findings, const BudgetPlan& plan) {
  std::vector<NamedChoice> named;
  for (const auto& [reason, segment] : llvm::reverse(plan.choices))
    named.emplace_back(moduleOf(findings, findings.segments[segment]), reason);
  return named;
}

std::vector<std::pair<CheckpointReason, std::vector<std::string>>>
groupByReason(llvm::ArrayRef<NamedChoice> choices) {
  std::map<CheckpointReason, std::vector<std::string>> names;
  for (const auto& [name, reason] : choices) {
    if (!llvm::is_contained(names[reason], name))
      names[reason].push_back(name);
  }
  std::vector<std::pair<CheckpointReason, std::vector<std::string>>> groups;
  groups.reserve(names.size());
  for (const auto& [reason, all] : names)
    groups.emplace_back(reason, foldNames(all));
  return groups;
}

llvm::StringRef describe(CheckpointReason reason) {
  switch (reason) {
  case CheckpointReason::Free:
    return "keeps its activations, which does not raise the peak";
  case CheckpointReason::Fits:
    return "keeps its activations, which fit in the budget";
  case CheckpointReason::NoRoom:
    return "is recomputed, as its activations do not fit";
  case CheckpointReason::FirstStep:
    return "is recomputed, as in every first step";
  case CheckpointReason::Nested:
    return "is recomputed, as it is inside another checkpoint";
  case CheckpointReason::Collectives:
    return "is recomputed, as it has collectives that all ranks must repeat";
  case CheckpointReason::ChangesState:
    return "is recomputed, as it changes buffers or other state, and does so again in backward";
  case CheckpointReason::Leaks:
    return "is recomputed, as it leaves a tensor behind that would begin to carry gradients";
  case CheckpointReason::Overwritten:
    return "is recomputed, as a tensor that it saved was changed in place before backward";
  case CheckpointReason::Detached:
    return "is left alone, as it is reentrant and none of its inputs needs a gradient";
  case CheckpointReason::Custom:
    return "is left alone, as it has a context or saved-tensor hooks of its own";
  case CheckpointReason::Foreign:
    return "is left alone, as it is another library's checkpoint";
  case CheckpointReason::Unrepeatable:
    return "gets no checkpoint, as running it twice would change the results";
  }
  llvm_unreachable("unknown reason");
}

std::string budgetInWords(int64_t bytes, llvm::ArrayRef<NamedChoice> choices) {
  const auto kept = llvm::count_if(choices, [](auto& c) { return keepsActivations(c.second); });
  return compose("A memory budget of {0} spares the recompute of {1} of {2}.", sizeInWords(bytes),
                 kept, counted(choices.size(), "segment"));
}

std::string unmetBudgetInWords(int64_t bytes, int64_t least, bool hasSegments) {
  return compose("The memory budget of {0} cannot be met. With {1}, the least budget is {2} ({3} "
                 "bytes).",
                 sizeInWords(bytes),
                 hasSegments ? "every segment recomputed" : "no checkpoints to recompute",
                 sizeInWords(least), least);
}

} // namespace gradplan
