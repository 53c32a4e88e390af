#include "runtime/protocol/checks/idle_watch.h"

#include "planner/ir/error.h"
#include "planner/report/diagnostics.h"
#include "planner/report/names.h"
#include "runtime/protocol/messages/status.h"

#include <llvm/ADT/DenseMap.h>
#include <llvm/ADT/StringExtras.h>

#include <map>

namespace gradplan {
namespace {

constexpr size_t kNamesShown = 32;

std::string warning(UnusedCause cause, llvm::ArrayRef<llvm::StringRef> names) {
  std::string list = printable(llvm::join(names.take_front(kNamesShown), ", "));
  if (names.size() > kNamesShown)
    list += compose(" and {0} more (the plan names them all)", names.size() - kNamesShown);
  return compose("gradplan: these trainable parameters have had no gradient on any rank: {0}. "
                 "Cause: {1}. Fix: {2}.",
                 list, adviceOn(cause).cause, adviceOn(cause).fix);
}

} // namespace

std::vector<std::string> IdleWatch::observe(llvm::ArrayRef<uint8_t> facts,
                                            const Findings& findings) {
  std::vector<std::string> warnings;
  if (const auto leaks = hasReportedLeaks_ ? std::nullopt : diagnoseLeaks(findings)) {
    hasReportedLeaks_ = true;
    warnings.push_back(compose("gradplan: {0}: {1}. Cause: {2}. Fix: {3}.", leaks->headline,
                               printable(llvm::join(foldNames(findings, leaks->parameters), ", ")),
                               leaks->advice.cause, leaks->advice.fix));
  }
  ParameterIds idle;
  for (ParameterId id = 0; id < facts.size(); ++id) {
    if (facts[id] & (kDense | kSparse))
      idleRounds_[id] = kTrained;
    else if ((facts[id] & kTrainable) && idleRounds_[id] < kReported)
      idle.push_back(id);
  }
  if (idle.empty())
    return warnings;

  llvm::DenseMap<ParameterId, UnusedCause> causes;
  for (const Unused& unused : findings.unused)
    causes[unused.parameter] = unused.cause;

  std::map<UnusedCause, std::vector<llvm::StringRef>> due;
  for (const ParameterId id : idle) {
    // No later batch can mend a detached segment, so there is nothing to wait for.
    const UnusedCause cause = causes.lookup(id);
    if (++idleRounds_[id] < kPatienceRounds && cause != UnusedCause::DetachedSegment)
      continue;
    idleRounds_[id] = kReported;
    due[cause].emplace_back(findings.parameters[id].name);
  }

  for (const auto& [cause, names] : due)
    warnings.push_back(warning(cause, names));
  return warnings;
}

ParameterIds IdleWatch::neverTrained() const {
  ParameterIds ids;
  for (ParameterId id = 0; id < idleRounds_.size(); ++id) {
    if (idleRounds_[id] != 0 && idleRounds_[id] != kTrained)
      ids.push_back(id);
  }
  return ids;
}

} // namespace gradplan
