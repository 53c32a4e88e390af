#include "runtime/torch/failure.h"

#include "planner/ir/error.h"

namespace gradplan {
namespace {

std::optional<int> findLostRank(const Channel& channel) {
  if (channel.size() == 2)
    return 1 - channel.rank();
  const auto lost = channel.side() ? channel.side()->peers().findLostRank() : std::nullopt;
  return lost == channel.rank() ? std::nullopt : lost;
}

} // namespace

std::string nameRanks(llvm::ArrayRef<int> ranks) {
  constexpr size_t kShown = 16;
  const llvm::ArrayRef<int> shown = ranks.take_front(kShown);
  return compose("rank{0} {1}{2}", ranks.size() == 1 ? "" : "s",
                 llvm::make_range(shown.begin(), shown.end()),
                 ranks.size() > kShown ? compose(" and {0} more", ranks.size() - kShown) : "");
}

std::string describeLoss(const Channel& channel, llvm::ArrayRef<Replica*> replicas,
                         const LostContact& error) {
  std::optional<std::string> bucket;
  for (const Replica* replica : replicas)
    bucket = bucket ? bucket : replica->stuckBucket();
  const std::optional<int> lost = findLostRank(channel);
  return compose(", {0}: lost contact with {1}, which may have died, stopped, been cut off, or not "
                 "begun this round. The backend says: {2}{3}",
                 bucket.value_or("outside the buckets"), lost ? nameRanks(*lost) : "another rank",
                 llvm::StringRef(error.what()).split('\n').first, error.advice);
}

} // namespace gradplan
