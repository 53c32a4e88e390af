#pragma once

#include "planner/ir/fit.h"
#include "planner/ir/schedule.h"

// These put a schedule and its prediction before a reader. They find nothing of their own.

namespace gradplan {

struct TextStyle {
  bool hasColour = false;
  /// Keeps long lists short.
  bool isBrief = true;
};

std::string explain(const Schedule& schedule, const Prediction& prediction, TextStyle style = {});

/// Whether the job fits, how fast it runs, what stock DDP would do, and what to change.
std::string answer(const Schedule& schedule, const Prediction& prediction, TextStyle style = {});

/// Only the parameters that get no gradient, if any, and what the trace assumed.
std::string explainWarnings(const Findings& findings, TextStyle style = {});

/// docs/planning.md has the fields.
std::string explainAsJson(const Schedule& schedule, const Prediction& prediction);
std::string fitAsJson(const FitTable& table);

/// One page that loads nothing and runs no script.
std::string explainAsHtml(const Schedule& schedule, const Prediction& prediction,
                          llvm::StringRef title);

} // namespace gradplan
