#include "planner/report/diagnostics.h"

#include "planner/ir/error.h"
#include "planner/report/words.h"

#include <llvm/ADT/StringExtras.h>

namespace gradplan {

Advice adviceOn(UnusedCause cause) {
  switch (cause) {
  case UnusedCause::Unknown:
    return {"the trace shows no cause", "freeze them if they are not meant to train"};
  case UnusedCause::Unread:
    return {"the traced forward did not use them", "freeze them, unless other batches do"};
  case UnusedCause::NoGrad:
    return {"the traced forward used them only with gradients off",
            "freeze them, or call their module outside no_grad()"};
  case UnusedCause::DeadEnd:
    return {"the traced forward used them, but the loss does not depend on the result",
            "freeze them, or look for a detach() or an output that the loss leaves out"};
  case UnusedCause::DetachedSegment:
    return {"they are in a reentrant checkpoint none of whose inputs needs a gradient, so its "
            "backward never runs",
            "make an input require grad (enable_input_require_grads() in transformers), or pass "
            "use_reentrant=False"};
  }
  llvm_unreachable("unknown cause");
}

Advice adviceOn(DdpFault fault) {
  constexpr llvm::StringLiteral kNotReentrant = "use gradplan, or pass use_reentrant=False";
  switch (fault) {
  case DdpFault::None:
    return {};
  case DdpFault::Unwrapped:
    return {"no forward of the wrapper feeds the backward, so DDP averages nothing",
            "use gradplan, or call the wrapper and not its module"};
  case DdpFault::Early:
    return {
        "it takes autograd.grad through the first forward for its first backward, and so counts "
        "no gradient",
        "use gradplan, or leave static_graph off"};
  case DdpFault::Late:
    return {"DDP averages when a reentrant segment ends, and this gradient grows afterwards",
            kNotReentrant};
  case DdpFault::Twice:
    return {"a reentrant segment adds to this gradient apart from its other uses, so it is marked "
            "ready twice",
            kNotReentrant};
  case DdpFault::Hidden:
    return {"a reentrant segment hides this parameter from DDP's search, so it is taken as unused "
            "and then marked ready twice",
            kNotReentrant};
  case DdpFault::Unreached:
    return {"the last forward's outputs do not lead to this parameter, so it is taken as unused "
            "and then marked ready twice",
            "use gradplan, or do all the work in one forward"};
  case DdpFault::Unused:
    return {"this parameter gets no gradient, and DDP is still waiting for it at the next step",
            "use gradplan, or freeze it"};
  case DdpFault::UnusedOutput:
    return {"only an output that the loss leaves out leads to this parameter, which DDP counts in "
            "its first step and then waits for",
            "use gradplan, or do not return that output"};
  case DdpFault::Accumulation:
    return {"its first backward must sync, and here gradients accumulate under no_sync()",
            "use gradplan, or sync every micro-batch"};
  }
  llvm_unreachable("unknown fault");
}

llvm::StringRef outcomeOf(DdpFault fault) {
  if (fault == DdpFault::None)
    return "works";
  return isSilent(fault) ? "diverges" : "raises";
}

llvm::StringRef describe(DdpSetting setting) {
  constexpr std::array kWords{"default", "find_unused_parameters=True", "static_graph=True"};
  return kWords[static_cast<size_t>(setting)];
}

bool isTrainersSetting(const Findings& findings, DdpSetting setting) {
  return findings.memory && findings.memory->job.training.ddpSetting == setting;
}

std::string settingInWords(const Findings& findings, DdpSetting setting) {
  return describe(setting).str() + (isTrainersSetting(findings, setting) ? " (the trainer's)" : "");
}

std::string verdictsInWords(const Findings& findings) {
  Groups<std::vector<std::string>> settingsByOutcome;
  for (const DdpVerdict& verdict : findings.verdicts) {
    const std::string setting = verdict.setting == DdpSetting::Default
                                    ? "by default"
                                    : "with " + describe(verdict.setting).str();
    if (isTrainersSetting(findings, verdict.setting))
      return compose("Stock DDP {0} {1}, which is how the trainer runs it.",
                     outcomeOf(verdict.fault), setting);
    settingsByOutcome[outcomeOf(verdict.fault).str()].push_back(setting);
  }
  if (settingsByOutcome.size() == 1)
    return compose("Stock DDP {0}, under each of its settings.", settingsByOutcome.front().first);
  std::vector<std::string> clauses;
  for (const auto& [outcome, settings] : settingsByOutcome)
    clauses.push_back(compose("{0} {1}", outcome, llvm::join(settings, " or ")));
  return compose("Stock DDP {0}.", llvm::join(clauses, ", and "));
}

std::optional<Diagnostic> diagnoseLeaks(const Findings& findings) {
  if (findings.leaks.empty())
    return std::nullopt;
  return Diagnostic{
      "leak",
      {"a tensor that is made inside a reentrant checkpoint, and not returned from it, is used "
       "later, and no gradient flows back through it",
       "pass use_reentrant=False or set a memory budget; if no gradient is meant, detach() it"},
      compose("the checkpoints that hold {0} lose gradients",
              counted(findings.leaks.size(), "trainable parameter")),
      findings.leaks};
}

std::vector<Diagnostic> diagnose(const Findings& findings) {
  std::map<UnusedCause, ParameterIds, std::greater<>> byCause;
  for (const Unused& unused : findings.unused)
    byCause[unused.cause].push_back(unused.parameter);
  std::vector<Diagnostic> diagnostics;
  if (std::optional<Diagnostic> leaks = diagnoseLeaks(findings))
    diagnostics.push_back(std::move(*leaks));
  for (const auto& [cause, ids] : byCause) {
    const char* headline =
        cause == UnusedCause::DetachedSegment ? "{0} will never train" : "{0} got no gradient";
    diagnostics.push_back({spell(cause), adviceOn(cause),
                           compose(headline, counted(ids.size(), "trainable parameter")), ids});
  }
  return diagnostics;
}

} // namespace gradplan
