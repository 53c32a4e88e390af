#pragma once

#include "planner/ir/parameter.h"

#include <mutex>

namespace gradplan {

/// What a live run did when, for Perfetto. Any thread may add to it.
class Timeline {
public:
  /// Since the epoch, so that the files of several ranks line up.
  static Microseconds now();

  /// Ends now. Spans of one track may overlap.
  void add(llvm::StringRef track, std::string name, Microseconds start);

  /// In Chrome's trace event format.
  std::string toJson(int rank) const;

private:
  struct Span {
    std::string track;
    std::string name;
    Microseconds start;
    Microseconds end;
  };

  mutable std::mutex mutex_;
  std::vector<Span> spans_;
};

} // namespace gradplan
