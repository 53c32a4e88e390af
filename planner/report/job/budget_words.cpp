#include "planner/report/job/budget_words.h"

#include "planner/ir/error.h"
#include "planner/report/job/job_words.h"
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

/// From the mildest. A change frees only about half of its part, so more are named than would just
/// do.
std::string changesInWords(const MemoryParts& parts, Stage stage, int64_t excess) {
  const int64_t ofUpdate = stage == Stage::Update ? parts.temporaries : 0;
  const std::array changes{
      std::pair("a smaller batch or shorter samples",
                parts.activations + parts.temporaries - ofUpdate),
      std::pair("an 8-bit optimizer, or more ranks to shard its state", parts.optimizer + ofUpdate),
      std::pair("fewer trained parameters, as with LoRA", parts.gradients + parts.buckets),
      std::pair("quantized or sharded weights", parts.weights)};
  std::string words = "Raise the budget";
  llvm::StringRef separator = ", or try ";
  int64_t left = excess;
  for (const auto& [change, bytes] : changes) {
    if (left > 0 && bytes > excess / 10) {
      words += std::exchange(separator, "; ").str() + change;
      left -= bytes / 2;
    }
  }
  return words;
}

std::string shardingInWords(llvm::ArrayRef<Parameter> parameters, const Sharding& sharding) {
  std::map<uint32_t, int64_t> shares;
  int64_t total = 0;
  int64_t largest = 0;
  for (const auto& [owner, ids] : sharding.broadcasts) {
    const int64_t bytes = bytesOfAll(parameters, ids);
    total += bytes;
    largest = std::max(largest, shares[owner] += bytes);
  }
  return compose("The optimizer's state is sharded over {0}, as {1}. A rank updates at most {2} of "
                 "{3} of weights, which are then sent in {4}.",
                 counted(shares.size(), "rank"),
                 sharding.reason == ShardReason::Asked ? "was asked" : "it does not fit whole",
                 sizeInWords(largest), sizeInWords(total),
                 counted(sharding.broadcasts.size(), "broadcast"));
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

std::string unmetBudgetInWords(int64_t bytes, int64_t least, bool hasSegments,
                               const MemoryParts& parts, Stage stage) {
  std::string words = compose(
      "The memory budget of {0} cannot be met. With {1}, the least budget is {2} ({3} bytes).",
      sizeInWords(bytes), hasSegments ? "every segment recomputed" : "no checkpoints to recompute",
      sizeInWords(least), least);
  if (parts.total() > 0)
    words += compose(" That peak holds {0}. {1}.", partsInWords(parts),
                     changesInWords(parts, stage, least - bytes));
  return words;
}

std::string describe(const Findings& findings, const BudgetPlan& plan, const MemoryPoint& peak) {
  if (plan.least <= plan.bytes)
    return budgetInWords(plan.bytes, namedChoices(findings, plan));
  return unmetBudgetInWords(plan.bytes, plan.least, !plan.choices.empty(), peak.parts,
                            peak.site.stage);
}

std::vector<NamedSaving> namedSavings(const Findings& findings, const Program& program) {
  const llvm::StringRef noRoom = spell(LateReason::NoRoom);
  std::vector<NamedSaving> savings;
  if (program.chunksLoss)
    savings.push_back(
        {Saving::ChunkedLoss, noRoom, "The loss is computed in chunks, as it does not fit whole."});
  if (program.hasLazyBuckets)
    savings.push_back({Saving::OneCopy, noRoom,
                       "Buckets take memory only as gradients move into them, as there is no room "
                       "for both."});
  if (const ParameterIds late = program.withoutRoom(); !late.empty())
    savings.push_back({Saving::OneCopy, noRoom,
                       compose("{0} of gradients are averaged when backward ends, as there is no "
                               "room for their buckets.",
                               sizeInWords(bytesOfAll(findings.parameters, late))),
                       late});
  if (program.sharding)
    savings.push_back({Saving::ShardedOptimizer, spell(program.sharding->reason),
                       shardingInWords(findings.parameters, *program.sharding)});
  return savings;
}

} // namespace gradplan
