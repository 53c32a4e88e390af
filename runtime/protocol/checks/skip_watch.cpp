#include "runtime/protocol/checks/skip_watch.h"

#include "planner/ir/error.h"
#include "runtime/protocol/transport.h"

namespace gradplan {

void SkipWatch::observe(const Status& status, int ranks, uint64_t round, const Host& host) {
  const llvm::SmallVector<int> suspects = status.ranksThat(RankFact::LeftForward);
  if (suspects.empty() || std::ssize(suspects) == ranks)
    return;
  const bool isFirst = suspicion_.empty();
  suspicion_ = compose("Before round {0}, only {1} ran a forward with gradients on that no "
                       "backward pass has used, and so may have skipped one.",
                       round, nameRanks(suspects));
  if (isFirst) {
    host.warn("gradplan: " + suspicion_ +
              " Skip a backward pass on all ranks or on none, and evaluate under no_grad().");
  }
}

} // namespace gradplan
