#include "runtime/c10d/channel.h"

#include "planner/ir/error.h"
#include "planner/ir/program.h"
#include "runtime/c10d/collective_tap.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/Support/MathExtras.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

namespace gradplan {
namespace {

constexpr std::chrono::milliseconds kSlice(100);

/// DDP never cuts a gradient, so scripts give tiny caps to get small buckets. Hundreds of
/// collectives for one gradient would make them many times slower.
constexpr int64_t kMostTinyPieces = 16;
constexpr int64_t kTinyPieceBytes = 64 << 10;

/// Null for a group that has none there, or is written in Python.
c10::intrusive_ptr<c10d::Backend> backendOf(c10d::ProcessGroup& group, c10::Device device) {
  const bool hasOne = llvm::is_contained(group.getDeviceTypes(), c10::Device(device.type()));
  return hasOne ? group.getBackend(device.type()) : nullptr;
}

bool hasBackend(c10d::ProcessGroup& group, c10::Device device, std::string_view name) {
  const auto backend = backendOf(group, device);
  return backend && nameOf(*backend) == name;
}

/// Zero if the group has no store. MPI's groups have one that cannot be used.
int64_t countWrapInStore(c10d::ProcessGroup& group) {
  try {
    return group.getStore() ? group.getStore()->add("gradplan/wraps", 1) : 0;
  } catch (const std::exception&) {
    return 0;
  }
}

/// Their ranks in the world, sorted. Empty for the world itself, and where the backend does not
/// say.
std::vector<uint64_t> membersOf(const c10d::ProcessGroup& group) {
  try {
    const auto options = group.getDefaultBackend()->getBackendOptions();
    auto members = options ? options->global_ranks_in_group : std::vector<uint64_t>();
    llvm::sort(members);
    return members;
  } catch (const std::exception&) {
    return {};
  }
}

/// c10d moves complex numbers as pairs of reals.
at::Tensor asReal(const at::Tensor& tensor) {
  return tensor.is_complex() ? at::view_as_real(tensor) : tensor;
}

} // namespace

class Channel::Pending final : public Transport::Message {
public:
  Pending(const Channel& channel, std::future<Words> result)
      : channel_(channel), result_(std::move(result)) {}

  bool isDue() const override { return !isUnderWayAfter({}); }

  Words receive() override {
    const auto start = std::chrono::steady_clock::now();
    while (isUnderWayAfter(kSlice)) {
      channel_.checkWhileWaiting();
      if (std::chrono::steady_clock::now() - start >= channel_.timeout())
        throw LostContact(compose("timed out after {0} ms", channel_.timeout().count()));
    }
    return result_.get();
  }

private:
  /// False for a deferred one, which does its own waiting.
  bool isUnderWayAfter(std::chrono::milliseconds limit) const {
    return result_.wait_for(limit) == std::future_status::timeout;
  }

  const Channel& channel_;
  std::future<Words> result_;
};

// `new_group` would need every rank of the world, so the side channel meets in the group's store.
// Only rank 0 counts the wraps there, so one that died half-way leaves nothing out of step.
Channel::Channel(const Group& group, const SideBackendFactory& makeBackend, c10::Device device)
    : group_(group), device_(device),
      isAlone_(group->getSize() == 1 || hasBackend(*group, device, "fake")),
      waitsOnHost_(hasBackend(*group, device, "gloo")) {
  static std::atomic<int64_t> latestWithoutStore = 0;
  if (isAlone_) {
    generation_ = ++latestWithoutStore;
    return;
  }
  const Words own{group->getRank() == 0 ? countWrapInStore(*group) : 0, latestWithoutStore + 1};
  const Words counts = merge(own, Combine::Max)->receive();
  c10::intrusive_ptr<c10d::Store> store;
  if (counts[0] == 0) {
    generation_ = latestWithoutStore = counts[1];
  } else {
    generation_ = counts[0];
    store = c10::make_intrusive<c10d::PrefixStore>(compose("gradplan/{0}", generation_),
                                                   group->getStore());
  }
  side_ = connectSideChannel(group, device, store, makeBackend);
  if (store && !side_)
    inStore_.emplace(store, rank(), size());
}

bool Channel::isWithin(const c10d::ProcessGroup& other) const {
  if (&other == group_.get())
    return true;
  if (other.getSize() < group_->getSize())
    return false;
  const std::vector<uint64_t> theirs = membersOf(other);
  return theirs.empty() || std::ranges::includes(theirs, membersOf(*group_));
}

std::chrono::milliseconds Channel::timeout() const {
  try {
    const auto backend = backendOf(*group_, device_);
    const auto options = backend ? backend->getBackendOptions() : nullptr;
    return options ? options->timeout : kProcessGroupDefaultTimeout;
  } catch (const std::exception&) {
    return kProcessGroupDefaultTimeout; // Third-party backends need not have options.
  }
}

Work Channel::reduce(const at::Tensor& tensor, c10d::ReduceOp::RedOpType op) const {
  const OwnCollectives own;
  std::vector tensors{asReal(tensor)};
  c10d::AllreduceOptions options;
  options.reduceOp = op;
  return group_->allreduce(tensors, options);
}

void Channel::reduceNow(const at::Tensor& tensor, c10d::ReduceOp::RedOpType op,
                        std::optional<int64_t> capBytes) const {
  const int64_t size = tensor.element_size();
  std::vector<Work> works;
  for (const at::Tensor& piece : tensor.view(-1).split(pieceLength(tensor.numel(), size, capBytes)))
    works.push_back(reduce(piece, op));
  for (const Work& work : works)
    wait(work);
}

std::vector<at::Tensor> Channel::gather(const at::Tensor& tensor) const {
  if (isAlone_)
    return {tensor};
  const OwnCollectives own;
  std::vector inputs{asReal(tensor.contiguous())};
  std::vector<at::Tensor> gathered;
  std::vector<std::vector<at::Tensor>> outputs(1);
  for (int i = 0; i < size(); ++i)
    outputs[0].push_back(
        asReal(gathered.emplace_back(at::empty(tensor.sizes(), tensor.options()))));
  wait(group_->allgather(outputs, inputs));
  return gathered;
}

// Gloo's work goes on after a wait for it has timed out. NCCL's would be aborted.
void Channel::wait(const Work& work) const {
  while (waitsOnHost_ && !work->isCompleted()) {
    try {
      work->wait(kSlice);
    } catch (const std::exception&) {
      if (!work->isCompleted())
        checkWhileWaiting();
    }
  }
  await(work);
  if (const auto backend = backendOf(*group_, device_))
    waitEvenIfCoalesced(*backend, work);
  noteWaited(work);
}

void Channel::checkWhileWaiting() const {
  checkForInterrupt();
  if (side_ && side_->peers().hasHeardOfFailure())
    throw LostContact("another rank has given up");
}

std::unique_ptr<Transport::Message> Channel::merge(Words words, Combine combine) const {
  std::future<Words> result;
  if (isAlone_ || words.empty())
    result = std::async(std::launch::deferred, [words = std::move(words)] { return words; });
  else if (side_)
    result = side_->merge(std::move(words), combine);
  else
    result = mergeOverGroup(group_, device_, words, combine, std::bind_front(&Channel::wait, this));
  return std::make_unique<Pending>(*this, std::move(result));
}

int64_t pieceLength(int64_t elements, int64_t elementBytes, std::optional<int64_t> capBytes,
                    uint32_t pieces) {
  const uint64_t step = std::max<int64_t>(kSlotAlignment / elementBytes, 1);
  const uint64_t withinCap = std::max<int64_t>(capBytes.value_or(INT64_MAX) / elementBytes, 1);
  const uint64_t all = std::max<int64_t>(elements, 1);
  if (pieces == 1 && all <= withinCap)
    return all;
  const uint64_t longest = withinCap < step ? withinCap : llvm::alignDown(withinCap, step);
  const uint64_t shortest =
      std::min<uint64_t>(all / kMostTinyPieces, kTinyPieceBytes / elementBytes);
  return std::max(std::min(llvm::alignTo(llvm::divideCeil(all, pieces), step), longest),
                  llvm::alignDown(shortest, step));
}

} // namespace gradplan
