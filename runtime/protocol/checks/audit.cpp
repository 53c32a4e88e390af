#include "runtime/protocol/checks/audit.h"

#include "planner/ir/error.h"
#include "planner/report/words.h"

#include <bit>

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
    keepLocalValues();
  }
}

void Audit::afterAveraging(const Transport& transport, const Report& merged, int64_t round,
                           bool hasCommHook) {
  if (failure_)
    return;
  hasSkippedMeans_ |= hasCommHook;
  const ParameterIds ids = hasCommHook ? ParameterIds() : merged.trainable();
  // Numbers that are not negative have the order of their bits.
  Words errors;
  for (const ParameterId id : ids)
    errors.push_back(std::bit_cast<int64_t>(errorOf(id)));
  errors = transport.maxOverRanks(std::move(errors));
  for (size_t i = 0; i < ids.size(); ++i) {
    if (errors[i] != 0) {
      fail(round, ids[i],
           compose("its gradient differs by up to {0:e2} from a plain all-reduce of the local ones",
                   std::bit_cast<double>(errors[i])));
      return;
    }
  }
  passed_ += 1;
}

} // namespace gradplan
