#pragma once

#include "planner/ir/findings.h"

namespace gradplan {

struct Advice {
  llvm::StringRef cause;
  llvm::StringRef fix;
};

Advice adviceOn(UnusedCause cause);
Advice adviceOn(DdpFault fault);

/// `works`, `raises` or `diverges`.
llvm::StringRef outcomeOf(DdpFault fault);
/// As a user would write it.
llvm::StringRef describe(DdpSetting setting);

/// Whether the job names a trainer that would pass this to stock DDP.
bool isTrainersSetting(const Findings& findings, DdpSetting setting);
/// As a user would write it, and marked if it is the trainer's.
std::string settingInWords(const Findings& findings, DdpSetting setting);
/// In one sentence, which has only the trainer's setting if that is known.
std::string verdictsInWords(const Findings& findings);

/// Trainable parameters that get no gradient, or only a part of it, all for one cause.
struct Diagnostic {
  llvm::StringRef kind;
  Advice advice;
  std::string headline;
  ParameterIds parameters;
};

/// For the findings' leaks, if they have any.
std::optional<Diagnostic> diagnoseLeaks(const Findings& findings);

/// The gravest first.
std::vector<Diagnostic> diagnose(const Findings& findings);

} // namespace gradplan
