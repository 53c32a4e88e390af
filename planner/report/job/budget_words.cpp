#include "planner/report/job/budget_words.h"

#include "planner/ir/error.h"
#include "planner/report/names.h"
#include "planner/report/words.h"

#include <llvm/ADT/StringExtras.h>

namespace gradplan {
namespace {

std::string reasonInWords(const NamedChoice& choice) {
  switch (choice.reason) {
  case CheckpointReason::Free:
    return "keeps its activations, which does not raise the peak";
  case CheckpointReason::Fits:
    return "keeps its activations, which fit in the budget";
  case CheckpointReason::Partly:
    return compose("keeps the {0} of its {1} that are dearest to recompute", choice.kept,
                   counted(choice.saved, "saved tensor"));
  case CheckpointReason::NoRoom:
    return "is recomputed, as its activations do not fit";
  case CheckpointReason::FirstStep:
    return "is recomputed, as in every first step";
  case CheckpointReason::Rerun:
    return "runs its Python again, as the script wrote it, since its activations do not fit";
  case CheckpointReason::Nested:
    return "is recomputed, as it is inside another checkpoint or has hooks of its own";
  case CheckpointReason::Collectives:
    return "runs its Python again, as the script wrote it, since all ranks must repeat its "
           "collectives";
  case CheckpointReason::ChangesState:
    return "is recomputed, as it changes buffers or other state, and does so again in backward";
  case CheckpointReason::Detached:
    return "is left alone, as it is reentrant and none of its inputs needs a gradient";
  case CheckpointReason::Custom:
    return "is left alone, as it has a context or saved-tensor hooks of its own";
  case CheckpointReason::Foreign:
    return "is left alone, as it is another library's checkpoint";
  }
  llvm_unreachable("unknown reason");
}

} // namespace

NamedChoice nameChoice(const Findings& findings, const CheckpointChoice& choice) {
  const Segment& segment = findings.segments[choice.segment];
  const Recording recording = segment.recording.value_or(Recording());
  return {moduleOf(findings, segment), choice.reason,
          countTensors(choice.spared(recording.evictions)), countTensors(recording.evictions),
          recording.obstacles};
}

std::vector<NamedChoice> namedChoices(const Findings& findings, const BudgetPlan& plan) {
  std::vector<NamedChoice> named;
  for (const CheckpointChoice& choice : llvm::reverse(plan.choices))
    named.push_back(nameChoice(findings, choice));
  return named;
}

std::vector<std::pair<std::string, std::vector<std::string>>>
groupChoices(llvm::ArrayRef<NamedChoice> choices) {
  std::map<std::pair<CheckpointReason, std::string>, std::vector<std::string>> names;
  for (const NamedChoice& choice : choices) {
    std::vector<std::string>& alike = names[{choice.reason, describe(choice)}];
    if (!llvm::is_contained(alike, choice.name))
      alike.push_back(choice.name);
  }
  std::vector<std::pair<std::string, std::vector<std::string>>> groups;
  groups.reserve(names.size());
  for (const auto& [key, all] : names)
    groups.emplace_back(key.second, foldNames(all));
  return groups;
}

std::string describe(const NamedChoice& choice) {
  const std::string obstacles = printable(llvm::join(choice.obstacles, ", "));
  return reasonInWords(choice) + (obstacles.empty() ? "" : "; it cannot replay " + obstacles);
}

std::string budgetInWords(int64_t bytes, llvm::ArrayRef<NamedChoice> choices) {
  const auto whole = llvm::count_if(choices, [](auto& c) { return keepsActivations(c.reason); });
  const auto some = std::ranges::count(choices, CheckpointReason::Partly, &NamedChoice::reason);
  return compose("A memory budget of {0} spares the recompute of {1} of {2}{3}.",
                 sizeInWords(bytes), whole, counted(choices.size(), "segment"),
                 some > 0 ? compose(", and part of that of {0}", some) : "");
}

std::string unmetBudgetInWords(int64_t bytes, int64_t least, bool hasSegments) {
  return compose("The memory budget of {0} cannot be met. With {1}, the least budget is {2} ({3} "
                 "bytes).",
                 sizeInWords(bytes),
                 hasSegments ? "every segment recomputed" : "no checkpoints to recompute",
                 sizeInWords(least), least);
}

} // namespace gradplan
