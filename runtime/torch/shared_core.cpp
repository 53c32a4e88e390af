#include "runtime/torch/shared_core.h"

#include <ATen/Parallel.h>
#include <llvm/Support/Threading.h>

#include <sched.h>

namespace gradplan {
namespace {

bool setPolicy(int policy) {
  const sched_param noPriority{};
  return sched_setscheduler(0, policy, &noPriority) == 0;
}

} // namespace

bool hasNoCoreToSpare(c10::Device device) {
  return device.is_cpu() &&
         at::get_num_threads() >=
             static_cast<int>(llvm::hardware_concurrency().compute_thread_count());
}

BatchPolicy::BatchPolicy()
    : isSwitched_(sched_getscheduler(0) == SCHED_OTHER && setPolicy(SCHED_BATCH)) {}

BatchPolicy::~BatchPolicy() {
  if (isSwitched_)
    setPolicy(SCHED_OTHER);
}

} // namespace gradplan
