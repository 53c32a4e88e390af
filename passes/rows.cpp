// A table is complete only when backward ends, so nothing hides it. Splitting sends its dense part
// early, if it has one, and only the touched rows late.

#include "passes/passes.h"
#include "planner/cost/cost_model.h"

namespace gradplan {
namespace {

/// Later batches may touch more rows.
constexpr int64_t kRequiredSaving = 2;

} // namespace

void splitTables(const PlanOptions& options, Schedule& schedule) {
  schedule.buckets.clear();
  for (Table& table : schedule.tables)
    table.split = false;
  if (schedule.chains)
    schedule.chains->interleaved = false;
  const Link link = schedule.link.value_or(Link());
  // A whole table sticks out however long backward takes, even where the link now seems too busy to
  // send it sooner.
  Microseconds exposed = unavoidableTime(schedule, options.marginPercent);
  for (Table& table : schedule.tables) {
    const Microseconds needed = kRequiredSaving * rowExchangeTime(schedule, table);
    const Microseconds atMost = link.transferTime(schedule.parameters[table.parameter].bytes());
    if (std::min(atMost, exposed) <= needed ||
        llvm::is_contained(options.wholeTables, table.parameter))
      continue;
    table.split = true;
    const Microseconds ifSplit = unavoidableTime(schedule, options.marginPercent);
    table.split = exposed - ifSplit > needed;
    exposed = table.split ? ifSplit : exposed;
  }
}

} // namespace gradplan
