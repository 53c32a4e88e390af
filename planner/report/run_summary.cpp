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

} // namespace

std::string runInWords(const RunRecord& run) {
  if (run.rounds == 0)
    return compose("gradplan: no backward pass averaged the gradients of {0}.\n",
                   printable(run.model));
  std::vector lines{compose("gradplan: {0} ran {1} on {2}, with {3}.", printable(run.model),
                            counted(run.rounds, "round"), counted(run.ranks, "rank"),
                            counted(run.repairs, "repair"))};
  if (run.times)
    lines.push_back(exposureInWords(*run.times));
  if (run.peakBytes) {
    lines.push_back(
        compose("Peak memory: {0} {1}.", sizeInWords(*run.peakBytes),
                run.device == "cpu" ? "in this process" : "of tensors on " + run.device));
  }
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
  const Json all = Json::object({{"model", run.model},
                                 {"ranks", run.ranks},
                                 {"rounds", run.rounds},
                                 {"repairs", run.repairs},
                                 {"step_us", run.times ? Json(run.times->step) : none},
                                 {"exposed_us", run.times ? Json(run.times->exposed) : none},
                                 {"peak_bytes", run.peakBytes ? Json(*run.peakBytes) : none},
                                 {"device", run.device},
                                 {"never_trained", each(run.neverTrained)},
                                 {"stock_ddp", ddp}});
  return all.text() + '\n';
}

} // namespace gradplan
