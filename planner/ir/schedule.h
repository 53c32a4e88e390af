#pragma once

#include "planner/ir/findings.h"
#include "planner/ir/program.h"

namespace gradplan {

/// What a plan file holds.
struct Schedule {
  Findings findings;
  Program program;

  bool operator==(const Schedule&) const = default;
};

/// The operation that splits the table.
RowExchange rowExchangeFor(const Table& table);

/// The completions that the program's operations wait for. That of a split table is of its dense
/// part, and has no contributions if there is no such part.
std::vector<Completion> awaitedCompletions(const Findings& findings, const Program& program);

/// Gives the program late reductions for the gradients that it has no other operation for.
void reduceTheRestLate(const Findings& findings, Program& program);

/// Checks that the runtime could follow the program, and that it fits the findings.
llvm::Error verify(const Schedule& schedule);

} // namespace gradplan
