#include "runtime/c10d/group_message.h"

#include "runtime/c10d/collective_tap.h"

#include <span>

namespace gradplan {

// NCCL has no bitwise OR, so for that each bit travels as a byte.
std::future<Words> mergeOverGroup(const Group& group, c10::Device device, const Words& words,
                                  Combine combine, std::function<void(const Work&)> wait) {
  const auto onHost = at::dtype(at::kLong).device(at::kCPU);
  const at::Tensor bits = at::arange(64, onHost);
  at::Tensor sent = at::tensor(words, onHost);
  if (combine == Combine::Or)
    sent = sent.unsqueeze(1).bitwise_right_shift(bits).bitwise_and(1).to(at::kByte);
  std::vector tensors{sent.to(device)};
  c10d::AllreduceOptions options;
  options.reduceOp = c10d::ReduceOp::MAX;
  const OwnCollectives own;
  const Work work = group->allreduce(tensors, options);
  return std::async(std::launch::deferred, [=, wait = std::move(wait)] {
    wait(work);
    at::Tensor merged = tensors.front().cpu();
    if (combine == Combine::Or)
      merged = merged.to(at::kLong).bitwise_left_shift(bits).sum(1);
    const std::span result(merged.const_data_ptr<int64_t>(), merged.numel());
    return Words(result.begin(), result.end());
  });
}

} // namespace gradplan
