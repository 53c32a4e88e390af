#pragma once

#include "planner/ir/findings.h"

namespace gradplan {

/// Medians over some rounds.
struct RoundTimes {
  /// From the end of one round to the end of the next.
  Microseconds step = 0;
  /// From the end of backward's own work until the gradients are the means.
  Microseconds exposed = 0;
  size_t rounds = 0;
};

/// What one wrapper has done in a live run, on one rank.
struct RunRecord {
  std::string model;
  int ranks = 0;
  int64_t rounds = 0;
  int64_t repairs = 0;
  std::optional<RoundTimes> times;
  /// On the CPU it is the whole process's, and on another device that of the tensors.
  std::optional<int64_t> peakBytes;
  std::string device;
  std::vector<std::string> neverTrained;
  /// For the flags that the script passed. The parameter is named in `ddpParameter`.
  std::optional<DdpVerdict> ddp;
  std::string ddpParameter;
};

/// A few lines for the end of a job.
std::string runInWords(const RunRecord& run);

/// docs/launching.md has the fields.
std::string runAsJson(const RunRecord& run);

} // namespace gradplan
