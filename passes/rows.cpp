// A table is complete only when backward ends, so nothing hides it. Splitting sends its dense part
// early, if it has one, and only the touched rows late.

#include "passes/passes.h"
#include "planner/cost/cost_model.h"

namespace gradplan {
namespace {

/// Later batches may touch more rows.
constexpr int64_t kRequiredSaving = 2;

} // namespace

void splitTables(const Findings& findings, const PlanOptions& options, Program& program) {
  const Link link = findings.link.value_or(Link());
  // A whole table sticks out however long backward takes, even where the link now seems too busy to
  // send it sooner.
  Microseconds exposed = unavoidableTime(findings, program, options.marginPercent);
  for (const Table& table : findings.tables) {
    const Microseconds needed = kRequiredSaving * rowExchangeTime(findings, table);
    const Microseconds atMost = link.transferTime(findings.parameters[table.parameter].bytes());
    if (std::min(atMost, exposed) <= needed || program.splits(table.parameter) ||
        llvm::is_contained(options.wholeTables, table.parameter))
      continue;
    Program split = program;
    split.rowExchanges.push_back(rowExchangeFor(table));
    const Microseconds ifSplit = unavoidableTime(findings, split, options.marginPercent);
    if (exposed - ifSplit > needed) {
      program = std::move(split);
      exposed = ifSplit;
    }
  }
}

} // namespace gradplan
