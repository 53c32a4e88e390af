#include "runtime/c10d/group_message.h"

#include "runtime/c10d/collective_tap.h"

#include <span>

namespace gradplan {
namespace {

constexpr int64_t kBitsInWord = 64;

at::Tensor bitPositions() {
  return at::arange(kBitsInWord, at::dtype(at::kLong).device(at::kCPU));
}

} // namespace

// NCCL has no bitwise OR, so for that each bit travels as a byte.
GroupMessage::GroupMessage(const Group& group, c10::Device device, const Words& words,
                           Combine combine)
    : combine_(combine), tensor_(at::tensor(words, at::dtype(at::kLong).device(at::kCPU))) {
  if (combine == Combine::Or)
    tensor_ = tensor_.unsqueeze(1).bitwise_right_shift(bitPositions()).bitwise_and(1).to(at::kByte);
  tensor_ = tensor_.to(device);
  std::vector tensors{tensor_};
  c10d::AllreduceOptions options;
  options.reduceOp = c10d::ReduceOp::MAX;
  const OwnCollectives own;
  work_ = group->allreduce(tensors, options);
}

Words GroupMessage::receive() const {
  await(work_);
  at::Tensor merged = tensor_.cpu();
  if (combine_ == Combine::Or)
    merged = merged.to(at::kLong).bitwise_left_shift(bitPositions()).sum(1);
  const std::span words(merged.const_data_ptr<int64_t>(), merged.numel());
  return {words.begin(), words.end()};
}

} // namespace gradplan
