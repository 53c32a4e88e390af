// Every ProcessGroup collective is a `c10d::` operator, and every operator passes the dispatcher's
// BackendSelect key, where these have no kernel. Ours there sees them at no cost to other
// operators.

#include "runtime/c10d/collective_tap.h"

#include "planner/trace/values.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <llvm/ADT/ArrayRef.h>
#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringRef.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/library.h>

#include <array>
#include <atomic>
#include <mutex>

namespace gradplan {
namespace {

/// Ranks need not issue the same number of these, so they cannot mark a place in a shared order.
constexpr std::array<llvm::StringRef, 4> kNotCollectives{"send", "recv", "recv_any_source",
                                                         "check_for_nan"};

CollectiveListener tapListener{.before = [](const auto&) {},
                               .after = [](const auto&, const auto&) {},
                               .waited = [](const auto&) {}};
std::atomic<void (*)(const c10::IValue&)> argumentWatch = nullptr;
thread_local bool issuingOwn = false;
thread_local uint64_t issued = 0;
std::mutex startedMutex;
std::atomic<StartedCollectives*> started = nullptr;

llvm::StringRef shortName(llvm::StringRef name) {
  return name.rsplit(':').second.trim('_');
}

template <typename Class>
c10::intrusive_ptr<Class> findObject(llvm::ArrayRef<c10::IValue> values) {
  for (const c10::IValue& value : values) {
    if (value.isObject() && value.type() == c10::getCustomClassType<c10::intrusive_ptr<Class>>())
      return value.toCustomClass<Class>();
  }
  return nullptr;
}

TappedCollective describe(const c10::OperatorHandle& op, llvm::ArrayRef<c10::IValue> arguments) {
  TappedCollective collective{.name = shortName(op.operator_name().name), .isOwn = issuingOwn};
  for (const c10::IValue& argument : arguments) {
    forEachTensor(argument, [&](const at::Tensor& tensor) {
      collective.device = tensor.is_cpu() ? collective.device : tensor.device();
    });
  }
  const auto group = findObject<c10d::ProcessGroup>(arguments);
  collective.group = group.get();
  if (collective.device.is_cpu())
    return collective;
  if (group && llvm::is_contained(group->getDeviceTypes(), c10::Device(collective.device.type())))
    collective.communicator = group->getBackend(collective.device.type()).get();
  return collective;
}

void tap(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const size_t first = stack->size() - op.schema().arguments().size();
  const auto top = [&] { return llvm::ArrayRef<c10::IValue>(*stack).drop_front(first); };
  const TappedCollective collective = describe(op, top());
  issued += 1;
  if (const auto watch = argumentWatch.load())
    llvm::for_each(top(), watch);
  tapListener.before(collective);
  const c10::DispatchKeySet below(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  op.redispatchBoxed(keys & below, stack);
  if (started)
    StartedCollectives::note(collective, findObject<c10d::Work>(top()));
  if (collective.communicator)
    tapListener.after(collective, findObject<c10d::Work>(top()));
}

torch::Library* registerTap() {
  auto* library = new torch::Library(torch::Library::IMPL, "c10d", c10::DispatchKey::BackendSelect,
                                     __FILE__, __LINE__);
  for (const c10::OperatorName& op : c10::Dispatcher::singleton().getAllOpNames()) {
    if (op.name.starts_with("c10d::") && !llvm::is_contained(kNotCollectives, shortName(op.name)))
      library->impl(c10::toString(op).c_str(), torch::CppFunction::makeFromBoxedFunction<&tap>());
  }
  return library;
}

void installTap() {
  // Never destroyed: other threads may be inside the dispatcher when the process exits.
  [[maybe_unused]] static const torch::Library* const kLibrary = registerTap();
}

} // namespace

std::string nameOf(const c10d::Backend& backend) {
  try {
    return backend.getBackendName();
  } catch (const c10::Error&) {
    return "";
  }
}

void waitEvenIfCoalesced(const c10d::Backend& backend, const Work& work) {
  if (nameOf(backend) == "nccl")
    work->getFuture()->wait();
}

void tapCollectives(CollectiveListener listener) {
  tapListener = listener;
  installTap();
}

void watchCollectiveArguments(void (*watch)(const c10::IValue&)) {
  argumentWatch = watch;
  installTap();
}

uint64_t collectivesOfThisThread() {
  return issued;
}

void noteWaited(const Work& work) {
  tapListener.waited(work);
}

OwnCollectives::OwnCollectives() : outer_(std::exchange(issuingOwn, true)) {}

OwnCollectives::~OwnCollectives() {
  issuingOwn = outer_;
}

StartedCollectives::StartedCollectives(const c10d::ProcessGroup& group) : group_(&group) {
  started = this;
}

StartedCollectives::~StartedCollectives() {
  const std::scoped_lock lock(startedMutex);
  started = nullptr;
}

void StartedCollectives::note(const TappedCollective& collective, const Work& work) {
  const std::scoped_lock lock(startedMutex);
  StartedCollectives* self = started;
  if (self && work &&
      (collective.group == self->group_ || std::this_thread::get_id() == self->thread_))
    self->works_.push_back(work);
}

// A work ends only after the callbacks of its future have run.
void StartedCollectives::awaitAll() {
  const auto take = [&] {
    const std::scoped_lock lock(startedMutex);
    return std::exchange(works_, {});
  };
  for (std::vector<Work> works = take(); !works.empty(); works = take())
    llvm::for_each(works, await);
}

} // namespace gradplan
