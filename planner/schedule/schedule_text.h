#pragma once

#include "planner/ir/record.h"
#include "planner/schedule/schedule.h"

namespace gradplan {

inline constexpr FileFormat kScheduleFormat{"schedule", 1};

std::string print(const Schedule& schedule);

/// Parses and verifies.
llvm::Expected<Schedule> parseSchedule(llvm::StringRef text);

} // namespace gradplan
