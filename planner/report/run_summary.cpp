#include "planner/report/run_summary.h"

#include "planner/ir/error.h"
#include "planner/report/diagnostics.h"
#include "planner/report/json.h"
#include "planner/report/names.h"
#include "planner/report/words.h"

#include <llvm/ADT/StringExtras.h>

namespace gradplan {
namespace {

constexpr size_t kIdleNamesShown = 4;

std::string exposureInWords(const RoundTimes& times) {
  const double share =
      static_cast<double>(times.exposed) / static_cast<double>(std::max<int64_t>(times.step, 1));
  return compose("Exposed communication: {0} of a step of {1} ({2:p1}), as the median of {3}.",
                 timeInWords(times.exposed), timeInWords(times.step), share,
                 counted(times.rounds, "round"));
}

std::string idleInWords(llvm::ArrayRef<std::string> names) {
  if (names.empty())
    return "Every trainable parameter had a gradient.";
  const std::vector<std::string> folded = foldNames(names);
  const auto shown = llvm::ArrayRef<std::string>(folded).take_front(kIdleNamesShown);
  return compose("{0} never had a gradient: {1}{2}.", counted(names.size(), "trainable parameter"),
                 printable(llvm::join(shown, ", ")),
                 shown.size() < folded.size() ? " and more" : "");
}

std::string ddpInWords(const DdpVerdict& verdict, llvm::StringRef parameter) {
  const std::string subject = verdict.setting == DdpSetting::Default
                                  ? "Stock DDP"
                                  : compose("Stock DDP with {0}", describe(verdict.setting));
  if (verdict.fault == DdpFault::None)
    return subject + " would have run the traced step too.";
  return compose("{0} would have {1}{2}: {3}.", subject,
                 isSilent(verdict.fault) ? "let the ranks drift apart" : "raised an error",
                 parameter.empty() ? "" : compose(" at '{0}'", printable(parameter)),
                 adviceOn(verdict.fault).cause);
}

std::string budgetUseInWords(const BudgetRecord::Use& use) {
  return compose("Memory budget: {0}. Tensors took at most {1}{2}.", sizeInWords(use.budget),
                 sizeInWords(use.peak), use.isMet ? "" : ", and so went over it");
}

std::string recomputeInWords(llvm::ArrayRef<NamedChoice> choices) {
  if (choices.empty())
    return "Nothing was recomputed: backward reached no checkpoint or repeated block outside "
           "compiled code.";
  const auto kept = llvm::count_if(choices, [](auto& c) { return keepsActivations(c.reason); });
  const auto partly = std::ranges::count(choices, CheckpointReason::Partly, &NamedChoice::reason);
  return compose("Recomputed in the latest step: {0} of {1} in full, and {2} in part.",
                 std::ssize(choices) - kept - partly, counted(choices.size(), "segment"), partly);
}

std::vector<std::string> memoryInLines(const RunRecord& run) {
  std::vector<std::string> lines;
  if (const std::optional<BudgetRecord>& budget = run.budget) {
    lines.push_back(budget->use ? budgetUseInWords(*budget->use)
                                : "Memory budget: not kept, as the allocator counts no memory.");
    lines.push_back(recomputeInWords(budget->choices));
    if (budget->times)
      lines.push_back(compose("Time gained (predicted): {0} in each backward over recomputing "
                              "every segment. Recomputing still took {1}.",
                              timeInWords(budget->times->gained),
                              timeInWords(budget->times->recompute)));
  }
  for (const NamedSaving& saving : run.savings)
    lines.push_back(saving.why);
  return lines;
}

Json budgetRecordAsJson(const BudgetRecord& budget) {
  const auto& [use, steps, choices, times] = budget;
  const Json none = nullptr;
  const auto choiceAsJson = [](const NamedChoice& choice) {
    return Json::object({{"module", choice.name}, {"reason", spell(choice.reason)}});
  };
  return Json::object({{"bytes", use ? Json(use->budget) : none},
                       {"peak_bytes", use ? Json(use->peak) : none},
                       {"met", use ? Json(use->isMet) : none},
                       {"steps", steps},
                       {"predicted_recompute_us", times ? Json(times->recompute) : none},
                       {"predicted_gain_us", times ? Json(times->gained) : none},
                       {"choices", each(choices, choiceAsJson)}});
}

std::string headingOf(const RunRecord& run) {
  const std::string model = printable(run.model);
  if (run.ranks == 0)
    return compose("gradplan: {0} ran under a memory budget, with no wrapper.", model);
  if (run.rounds == 0)
    return compose("gradplan: no backward pass averaged the gradients of {0}.", model);
  return compose("gradplan: {0} ran {1} on {2}, with {3}.", model, counted(run.rounds, "round"),
                 counted(run.ranks, "rank"), counted(run.repairs, "repair"));
}

} // namespace

std::string runInWords(const RunRecord& run) {
  std::vector lines{headingOf(run)};
  if (run.ranks > 0 && run.rounds == 0)
    return lines.front() + '\n';
  if (run.times)
    lines.push_back(exposureInWords(*run.times));
  if (run.peakBytes) {
    lines.push_back(
        compose("Peak memory: {0} {1}.", sizeInWords(*run.peakBytes),
                run.device == "cpu" ? "in this process" : "of tensors on " + run.device));
  }
  llvm::append_range(lines, memoryInLines(run));
  if (run.rounds > 0)
    lines.push_back(idleInWords(run.neverTrained));
  if (run.ddp)
    lines.push_back(ddpInWords(*run.ddp, run.ddpParameter));
  return llvm::join(lines, "\n  ") + '\n';
}

std::string runAsJson(const RunRecord& run) {
  const Json none = nullptr;
  Json ddp = none;
  if (run.ddp) {
    ddp = Json::object({{"setting", spell(run.ddp->setting)},
                        {"outcome", outcomeOf(run.ddp->fault)},
                        {"parameter", run.ddp->parameter ? Json(run.ddpParameter) : none}});
  }
  const auto savingAsJson = [](const NamedSaving& saving) {
    return Json::object({{"kind", spell(saving.kind)}, {"why", saving.why}});
  };
  const Json all = Json::object({{"model", run.model},
                                 {"ranks", run.ranks},
                                 {"rounds", run.rounds},
                                 {"repairs", run.repairs},
                                 {"step_us", run.times ? Json(run.times->step) : none},
                                 {"exposed_us", run.times ? Json(run.times->exposed) : none},
                                 {"peak_bytes", orNull(run.peakBytes)},
                                 {"device", run.device},
                                 {"never_trained", run.neverTrained},
                                 {"stock_ddp", ddp},
                                 {"budget", run.budget ? budgetRecordAsJson(*run.budget) : none},
                                 {"savings", each(run.savings, savingAsJson)}});
  return textOf(all);
}

} // namespace gradplan
