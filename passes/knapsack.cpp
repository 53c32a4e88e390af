// A knapsack with a limit on each prefix. After each candidate it keeps the selections that no
// other beats in both bytes and time, and one of those leads to the best.

#include "passes/knapsack.h"

#include <llvm/ADT/STLExtras.h>

namespace gradplan {
namespace {

/// The result is exact up to this many. Beyond, every other one is dropped.
constexpr size_t kMostSelections = 1024;

struct Selection {
  int64_t bytes = 0;
  Microseconds time = 0;
  /// The selection among the earlier candidates that this one extends.
  uint32_t parent = 0;
  bool keepsLatest = false;
};

/// In rising order of both bytes and time. The first takes no bytes, and so always fits.
using Front = std::vector<Selection>;

Front extend(const Front& front, const Candidate& candidate) {
  Front all;
  for (const bool keeps : {true, false}) {
    for (uint32_t i = 0; i < front.size() && (!keeps || candidate.time > 0); ++i)
      all.push_back({front[i].bytes + (keeps ? candidate.bytes : 0),
                     front[i].time + (keeps ? candidate.time : 0), i, keeps});
  }
  llvm::stable_sort(all, [](const Selection& a, const Selection& b) {
    return std::tie(a.bytes, b.time) < std::tie(b.bytes, a.time);
  });
  Front next;
  for (const Selection& selection : all) {
    if (selection.bytes <= std::max<int64_t>(candidate.room, 0) &&
        (next.empty() || selection.time > next.back().time))
      next.push_back(selection);
  }
  if (next.size() <= kMostSelections)
    return next;
  Front thinned;
  for (size_t i = 0; i < next.size(); ++i) {
    if (i % 2 == 0 || i + 1 == next.size())
      thinned.push_back(next[i]);
  }
  return thinned;
}

} // namespace

std::vector<bool> chooseToKeep(llvm::ArrayRef<Candidate> candidates) {
  std::vector<Front> fronts{Front{Selection()}};
  for (const Candidate& candidate : candidates)
    fronts.push_back(extend(fronts.back(), candidate));

  std::vector<bool> keeps(candidates.size());
  size_t position = fronts.back().size() - 1;
  for (size_t i = candidates.size(); i > 0; --i) {
    keeps[i - 1] = fronts[i][position].keepsLatest;
    position = fronts[i][position].parent;
  }
  return keeps;
}

} // namespace gradplan
