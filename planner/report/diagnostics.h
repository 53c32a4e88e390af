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
