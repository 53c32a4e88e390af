#pragma once

#include "planner/ir/text/graph_text.h"
#include "planner/ir/text/schedule_text.h"

#include <gmock/gmock.h>

#include <stdexcept>

namespace gradplan {

using testing::ElementsAre;
using testing::HasSubstr;

template <typename T>
T valueOf(llvm::Expected<T> result) {
  if (!result)
    throw std::runtime_error(llvm::toString(result.takeError()));
  return std::move(*result);
}

template <typename T>
std::string errorOf(llvm::Expected<T> result) {
  return result ? "no error" : llvm::toString(result.takeError());
}

/// These add the first and last line, so the body starts on line 2.
inline llvm::Expected<Graph> graphOf(const std::string& body) {
  return parseGraph("gradplan graph 3\n" + body + "\nend\n");
}

inline llvm::Expected<Schedule> scheduleOf(const std::string& body) {
  return parseSchedule("gradplan schedule 3\n" + body + "\nend\n");
}

inline Findings findingsOf(const std::string& body) {
  return valueOf(scheduleOf(body)).findings;
}

/// A body, and part of the error that it must give.
struct Rejection {
  std::string body;
  std::string error;
};

} // namespace gradplan
