#pragma once

#include "planner/ir/schedule.h"
#include "planner/ir/text/record.h"

namespace gradplan {

inline constexpr FileFormat kScheduleFormat{"schedule", 3};

std::string print(const Schedule& schedule);

/// Parses and verifies.
llvm::Expected<Schedule> parseSchedule(llvm::StringRef text);

} // namespace gradplan
