#include "runtime/torch/skip_watch.h"

#include "planner/ir/error.h"
#include "runtime/torch/failure.h"

namespace gradplan {
namespace {

constexpr const char* kAdvice = "Skip a backward pass on all ranks or on none";

/// Minus infinity is usual in masked logits, but not in a loss.
bool hasBlownUp(const at::Tensor& output) {
  return (output.numel() == 1 ? output.isfinite().logical_not() : output.isnan())
      .any()
      .item<bool>();
}

} // namespace

void SkipWatch::observe(const Channel& channel, const Status& status, uint64_t round,
                        llvm::ArrayRef<Replica*> replicas) {
  const llvm::SmallVector<int> suspects = status.ranksThat(RankFact::LeftForward);
  if (suspects.empty() || std::ssize(suspects) == channel.size())
    return;

  const bool blewUp = llvm::any_of(replicas, [](const Replica* replica) {
    return llvm::any_of(replica->leftovers().smallOutputs, hasBlownUp);
  });
  const auto answers = channel.gatherNumbers({blewUp ? 1 : 0});
  llvm::SmallVector<int> culprits = suspects;
  llvm::erase_if(culprits, [&](int rank) { return answers[rank][0] == 0; });
  if (!culprits.empty())
    throw std::runtime_error(
        compose("{0} skipped a backward pass after a forward that gave NaN or infinity, and the "
                "others ran theirs. {1}",
                nameRanks(culprits), kAdvice));

  const bool isFirst = suspicion_.empty();
  suspicion_ = compose("Before round {0}, only {1} ran a forward with gradients on that no "
                       "backward pass has used, and so may have skipped one.",
                       round, nameRanks(suspects));
  if (isFirst) {
    TORCH_WARN("gradplan: ", suspicion_, " ", kAdvice, ", and evaluate under no_grad().");
  }
}

} // namespace gradplan
