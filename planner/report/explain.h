#pragma once

#include "planner/ir/schedule.h"

// These put a schedule's records before a reader, with the cost model's predictions. They find
// nothing of their own.

namespace gradplan {

struct TextStyle {
  bool hasColour = false;
  /// Keeps long lists short.
  bool isBrief = true;
};

std::string explain(const Schedule& schedule, TextStyle style = {});

/// Only the parameters that get no gradient, if any, and what the trace assumed.
std::string explainWarnings(const Schedule& schedule, TextStyle style = {});

/// docs/planning.md has the fields.
std::string explainAsJson(const Schedule& schedule);

/// One page that loads nothing and runs no script.
std::string explainAsHtml(const Schedule& schedule, llvm::StringRef title);

} // namespace gradplan
