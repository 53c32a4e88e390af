#include "runtime/protocol/checks/audit.h"

#include "planner/ir/error.h"
#include "planner/report/words.h"

namespace gradplan {

std::string Audit::verdict() const {
  if (failure_)
    return *failure_;
  if (passed_ == 0)
    return "gradplan: nothing was checked, since the ranks ran no round together.";
  return compose("gradplan: checked {0}. {1}", counted(passed_, "round"),
                 hasSkippedMeans_ ? "All ranks have the same weights. The gradients were not "
                                    "checked, since a communication hook decides them."
                                  : "Each gradient equals a plain all-reduce of the local ones, "
                                    "and all ranks have the same weights.");
}

void Audit::fail(int64_t round, ParameterId id, llvm::StringRef finding) {
  failure_ = compose("gradplan: the check failed in round {0} at '{1}': {2}.", round,
                     weights_.name(id), finding);
}

void Audit::beforeAveraging(const Report& merged, int64_t round, bool hasCommHook) {
  if (const ParameterIds ids = weights_.findDrifted(merged.trainable()); !ids.empty()) {
    fail(round, ids.front(),
         compose("the ranks have different values of it{0}. Look for an optimizer step, a learning "
                 "rate or a change to the weights or gradients that is not the same on all ranks",
                 ids.size() > 1 ? compose(" and {0} more", ids.size() - 1) : ""));
  } else if (!hasCommHook) {
    reference_.keepLocalValues();
  }
}

void Audit::afterAveraging(const Report& merged, int64_t round, bool hasCommHook) {
  if (failure_)
    return;
  hasSkippedMeans_ |= hasCommHook;
  if (const auto wrong =
          hasCommHook ? std::nullopt : reference_.findWrongMean(merged.trainable())) {
    fail(round, wrong->parameter,
         compose("its gradient differs by up to {0:e2} from a plain all-reduce of the local ones",
                 wrong->error));
  } else {
    passed_ += 1;
  }
}

} // namespace gradplan
