#include "runtime/torch/channel.h"

#include "runtime/torch/collective_tap.h"
#include "runtime/torch/shared_core.h"

#include <llvm/ADT/STLExtras.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include <cstring>

namespace gradplan {
namespace {

std::chrono::milliseconds timeoutOf(c10d::ProcessGroup& group) {
  try {
    return group.getBackend(group.getDeviceTypes().at(0).type())->getBackendOptions()->timeout;
  } catch (const std::exception&) {
    return kProcessGroupDefaultTimeout; // Third-party backends need not have options.
  }
}

int64_t nextGeneration(c10d::ProcessGroup& group) {
  TORCH_CHECK(group.getStore(), "gradplan: the process group has no store");
  return (group.getStore()->add("gradplan/arrivals", 1) - 1) / group.getSize();
}

bool hasBackend(c10d::ProcessGroup& group, c10::DeviceType type, std::string_view name) {
  return llvm::any_of(group.getDeviceTypes(), [&](const c10::Device& device) {
    return device.type() == type && group.getBackend(type)->getBackendName() == name;
  });
}

c10d::AllreduceOptions optionsFor(c10d::ReduceOp::RedOpType op) {
  c10d::AllreduceOptions options;
  options.reduceOp = op;
  return options;
}

template <typename Options>
Options within(std::chrono::milliseconds timeout, Options options) {
  options.timeout = timeout;
  return options;
}

/// c10d moves complex numbers as pairs of reals.
at::Tensor asReal(const at::Tensor& tensor) {
  return tensor.is_complex() ? at::view_as_real(tensor) : tensor;
}

template <typename T>
at::Tensor hostTensor(llvm::ArrayRef<T> values) {
  at::Tensor tensor = at::empty({static_cast<int64_t>(values.size())},
                                at::dtype(c10::CppTypeToScalarType<T>::value).device(at::kCPU));
  std::ranges::copy(values, tensor.mutable_data_ptr<T>());
  return tensor;
}

std::vector<at::Tensor> emptyLike(const at::Tensor& tensor, int count) {
  std::vector<at::Tensor> tensors(count);
  std::ranges::generate(tensors, [&] { return at::empty_like(tensor); });
  return tensors;
}

} // namespace

// `new_group` would need every rank of the world, so our backends meet in the group's store.
Channel::Channel(const Group& group, const HostBackendFactory& makeHostBackend, c10::Device device)
    : group_(group), generation_(nextGeneration(*group)),
      usesNccl_(hasBackend(*group, c10::kCUDA, "nccl")),
      store_(c10::make_intrusive<c10d::PrefixStore>("gradplan/" + std::to_string(generation_),
                                                    group->getStore())) {
  const auto make = [&](const c10::intrusive_ptr<c10d::Store>& store) {
    const BatchPolicy forItsThreads;
    return makeHostBackend(store, group->getRank(), group->getSize(), timeout());
  };
  host_ = make(store_);
  uint8_t allShareCores = hasBackend(*group, c10::kCPU, "gloo") && hasNoCoreToSpare(device) ? 1 : 0;
  merge(allShareCores, c10d::ReduceOp::MIN).receive(allShareCores);
  if (allShareCores != 0)
    standIn_ = make(c10::make_intrusive<c10d::PrefixStore>("gradients", store_));
}

std::chrono::milliseconds Channel::timeout() const {
  return timeoutOf(*group_);
}

bool Channel::isBusy() const {
  return (latestMessage_ && !latestMessage_->isCompleted()) || *runningOnStandIn_ > 0;
}

Work Channel::reduce(const at::Tensor& tensor, c10d::ReduceOp::RedOpType op) const {
  const OwnCollectives own;
  std::vector tensors{asReal(tensor)};
  if (!standIn_ || !tensor.is_cpu())
    return group_->allreduce(tensors, optionsFor(op));
  Work work = standIn_->allreduce(tensors, within(timeout(), optionsFor(op)));
  ++*runningOnStandIn_;
  work->getFuture()->addCallback(
      [running = runningOnStandIn_](c10::ivalue::Future& /*done*/) { --*running; });
  return work;
}

void Channel::reduceNow(const at::Tensor& tensor, c10d::ReduceOp::RedOpType op,
                        std::optional<int64_t> capBytes) const {
  const int64_t perPiece = capBytes ? *capBytes / tensor.element_size() : tensor.numel();
  std::vector<Work> works;
  for (const at::Tensor& piece : tensor.view(-1).split(std::max<int64_t>(perPiece, 1)))
    works.push_back(reduce(piece, op));
  for (const Work& work : works)
    await(work);
}

std::vector<at::Tensor> Channel::gather(const at::Tensor& tensor) const {
  const OwnCollectives own;
  std::vector<at::Tensor> gathered = emptyLike(tensor.contiguous(), size());
  std::vector inputs{asReal(tensor.contiguous())};
  std::vector<std::vector<at::Tensor>> outputs(1);
  std::ranges::transform(gathered, std::back_inserter(outputs[0]), asReal);
  await(group_->allgather(outputs, inputs));
  return gathered;
}

Channel::Merge Channel::merge(llvm::ArrayRef<uint8_t> bytes, c10d::ReduceOp::RedOpType op) const {
  Merge merge;
  merge.message_ = hostTensor(bytes);
  std::vector tensors{merge.message_};
  merge.work_ = latestMessage_ = host_->allreduce(tensors, within(timeout(), optionsFor(op)));
  return merge;
}

void Channel::Merge::receive(llvm::MutableArrayRef<uint8_t> bytes) const {
  awaitOnHost(work_);
  std::copy_n(message_.const_data_ptr<uint8_t>(), bytes.size(), bytes.begin());
}

bool Channel::isSameOnAllRanks(uint64_t number) const {
  const auto ranks = gatherNumbers({static_cast<int64_t>(number)});
  return std::ranges::count(ranks, ranks.front()) == size();
}

std::vector<std::vector<int64_t>> Channel::gatherNumbers(llvm::ArrayRef<int64_t> numbers) const {
  std::vector inputs{hostTensor(numbers)};
  std::vector<std::vector<at::Tensor>> outputs{emptyLike(inputs[0], size())};
  latestMessage_ = host_->allgather(outputs, inputs, within(timeout(), c10d::AllgatherOptions()));
  awaitOnHost(latestMessage_);
  std::vector<std::vector<int64_t>> gathered;
  for (const at::Tensor& output : outputs[0])
    gathered.push_back(llvm::ArrayRef<int64_t>(output.const_data_ptr<int64_t>(), numbers.size()));
  return gathered;
}

std::string Channel::broadcastText(llvm::StringRef text, int64_t size, int root) const {
  if (size == 0)
    return {};
  std::vector<uint8_t> bytes(text.bytes_begin(), text.bytes_end());
  bytes.resize(size);
  std::vector tensors{hostTensor<uint8_t>(bytes)};
  c10d::BroadcastOptions options;
  options.rootRank = root;
  latestMessage_ = host_->broadcast(tensors, within(timeout(), options));
  awaitOnHost(latestMessage_);
  const auto* received = tensors[0].const_data_ptr<uint8_t>();
  return {received, received + size};
}

} // namespace gradplan
