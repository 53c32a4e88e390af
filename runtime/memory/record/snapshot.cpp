#include "runtime/memory/record/snapshot.h"

#include "planner/trace/profile/kernel_work.h"
#include "runtime/c10d/collective_tap.h"

#include <ATen/ops/empty.h>
#include <llvm/ADT/DenseMap.h>
#include <llvm/ADT/Sequence.h>
#include <llvm/Support/ManagedStatic.h>
#include <torch/library.h>

#include <cstring>
#include <mutex>
#include <pthread.h>

namespace gradplan {
namespace {

/// Those that count on the present contents of each storage. Its lock also guards their members.
/// Nothing is allocated or freed under that lock, as either can come back here.
struct Readers {
  struct Entry {
    std::weak_ptr<Snapshot> snapshot;
    std::weak_ptr<Snapshot> copy;
    std::weak_ptr<EscapedStorage> escaped;
    /// Never beside a snapshot, as a storage can have only one `PointerWatch`.
    WriteWatch* watch = nullptr;
  };

  void eraseIfUnused(const c10::StorageImpl* storage) {
    const auto found = entries.find(storage);
    if (found != entries.end() && found->second.snapshot.expired() &&
        found->second.copy.expired() && found->second.escaped.expired() && !found->second.watch)
      entries.erase(found);
  }

  std::mutex mutex;
  llvm::DenseMap<const c10::StorageImpl*, Entry> entries;
};

/// Never destroyed: tensors outlive statics.
llvm::ManagedStatic<Readers> readers;

void beforeWritesTo(const c10::IValue& argument) {
  forEachTensor(argument, [](const at::Tensor& tensor) {
    if (tensor.has_storage())
      beforeWrite(tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl());
  });
}

/// `_lazy_clone` writes nothing, but needs a storage that nobody watches.
bool disturbs(const c10::FunctionSchema& schema, size_t index,
              llvm::ArrayRef<c10::IValue> arguments = {}) {
  return writesTo(schema, index, arguments) || schema.name() == "aten::_lazy_clone";
}

void announceWrites(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                    torch::jit::Stack* stack) {
  const auto arguments = argumentsOf(op.schema(), *stack);
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (disturbs(op.schema(), i, arguments))
      beforeWritesTo(arguments[i]);
  }
  const c10::DispatchKeySet below(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  op.redispatchBoxed(keys & below, stack);
}

} // namespace

// Every operator passes the key BackendSelect, where those that write have no kernel. Ours there
// costs other operators nothing.
void watchWrites() {
  pthread_atfork([] { readers->mutex.lock(); }, [] { readers->mutex.unlock(); },
                 [] { readers->mutex.unlock(); });
  watchCollectiveArguments(beforeWritesTo);
  constexpr c10::DispatchKey kKey = c10::DispatchKey::BackendSelect;
  // Never destroyed: other threads may be inside the dispatcher when the process exits.
  static auto* const library =
      new torch::Library(torch::Library::IMPL, "aten", kKey, __FILE__, __LINE__);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || !name.name.starts_with("aten::") || isComposite(*op) || isView(*op) ||
        op->hasKernelForDispatchKey(kKey))
      continue;
    if (llvm::any_of(llvm::seq<size_t>(0, op->schema().arguments().size()),
                     [&](size_t i) { return disturbs(op->schema(), i); }))
      library->impl(c10::toString(name).c_str(),
                    torch::CppFunction::makeFromBoxedFunction<&announceWrites>());
  }
}

c10::Storage copyOf(const c10::Storage& storage) {
  const c10::impl::ForceDispatchKeyGuard unseen(
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
  const auto options = at::dtype(at::kByte).device(storage.device());
  const at::Tensor bytes = at::empty({0}, options).set_(storage);
  return at::empty(bytes.sizes(), options).copy_(bytes).storage();
}

void beforeWrite(c10::StorageImpl* storage) {
  std::shared_ptr<Snapshot> snapshot;
  std::shared_ptr<EscapedStorage> escaped;
  c10::Storage contents;
  std::unique_lock lock(readers->mutex);
  const auto found = readers->entries.find(storage);
  if (found == readers->entries.end())
    return;
  if (WriteWatch* watch = found->second.watch)
    watch->stop();
  snapshot = found->second.snapshot.lock();
  escaped = found->second.escaped.lock();
  if (escaped)
    escaped->overwritten_ = escaped->lock();
  if (snapshot && snapshot->shared_) {
    snapshot->watch_.stop(*storage);
    contents = snapshot->watch_.takeOldContents();
    const bool isWanted = snapshot->guard_ != Snapshot::Guard::OperatorsUntilBackward ||
                          snapshot->backwardsAtRead_ == *snapshot->backwards_;
    if (!contents && isWanted) {
      const c10::Storage present = snapshot->storage_;
      lock.unlock();
      contents = copyOf(present);
      lock.lock();
    }
    if (std::exchange(snapshot->shared_, nullptr))
      std::swap(snapshot->storage_, contents);
  }
  readers->entries.erase(storage);
}

Snapshot::~Snapshot() {
  if (!shared_ && !copied_)
    return;
  const std::scoped_lock lock(readers->mutex);
  if (shared_)
    watch_.stop(*shared_);
  readers->eraseIfUnused(shared_ ? shared_ : copied_);
}

// Each layer may read one mask, so equal contents share a copy.
std::shared_ptr<Snapshot> Snapshot::copy(const c10::Storage& storage) {
  const c10::StorageImpl* address = storage.unsafeGetStorageImpl();
  std::unique_lock lock(readers->mutex);
  std::shared_ptr<Snapshot> copy = readers->entries.lookup(address).copy.lock();
  lock.unlock();
  if (copy && storage.device().is_cpu() && copy->storage_.device().is_cpu() &&
      copy->bytes_ == storage.nbytes() && storage.data() &&
      std::memcmp(copy->storage_.data(), storage.data(), copy->bytes_) == 0)
    return copy;
  copy = std::make_shared<Snapshot>(copyOf(storage));
  copy->copied_ = address;
  lock.lock();
  readers->entries[address].copy = copy;
  return copy;
}

bool Snapshot::isUnchangedSince(const c10::Storage& storage, uint64_t sequence) {
  std::shared_ptr<Snapshot> snapshot;
  const std::scoped_lock lock(readers->mutex);
  snapshot = readers->entries.lookup(storage.unsafeGetStorageImpl()).snapshot.lock();
  return snapshot && snapshot->shared_ && snapshot->sequence_ <= sequence;
}

bool Snapshot::shares(const c10::StorageImpl* storage) const {
  const std::scoped_lock lock(readers->mutex);
  return shared_ == storage;
}

// Whoever took the address holds the storage too, so the assignment frees nothing.
void Snapshot::beginRead() {
  reads_ += 1;
  if (!shared_ || !watch_.stop(*shared_))
    return;
  if (c10::Storage contents = watch_.takeOldContents()) {
    storage_ = std::move(contents);
    readers->entries[std::exchange(shared_, nullptr)].snapshot.reset();
  }
}

Snapshot::Read::Read(std::shared_ptr<Snapshot> snapshot) {
  const std::scoped_lock lock(readers->mutex);
  TORCH_CHECK(snapshot->storage_ && snapshot->storage_.nbytes() >= snapshot->bytes_,
              "one of the variables needed for gradient computation has been modified by an "
              "inplace operation: gradplan must recompute from a weight that has since been "
              "updated or freed");
  snapshot->beginRead();
  storage_ = snapshot->storage_;
  snapshot_ = std::move(snapshot);
}

Snapshot::Read::Read(const c10::Storage& storage, Guard guard, const BackwardCount& backwards)
    : storage_(storage) {
  c10::StorageImpl* address = storage.unsafeGetStorageImpl();
  std::shared_ptr<Snapshot> earlier;
  if (guard != Guard::Copy) {
    const std::scoped_lock lock(readers->mutex);
    if (WriteWatch* watch = readers->entries.lookup(address).watch)
      watch->stop();
    earlier = readers->entries.lookup(address).snapshot.lock();
    if (earlier)
      earlier->beginRead();
    PointerWatch trial;
    if (earlier && earlier->shared_) {
      snapshot_ = std::move(earlier);
    } else if (guard != Guard::Pointers || (trial.start(*address) && !trial.stop(*address))) {
      snapshot_ = std::make_shared<Snapshot>(storage);
      snapshot_->shared_ = address;
      snapshot_->guard_ = guard;
      snapshot_->reads_ = 1;
      readers->entries[address].snapshot = snapshot_;
    }
    if (snapshot_) {
      snapshot_->backwards_ = backwards;
      snapshot_->backwardsAtRead_ = *backwards;
    }
  }
  if (!snapshot_)
    snapshot_ = copy(storage);
}

Snapshot::Read::~Read() {
  if (!snapshot_)
    return;
  const std::scoped_lock lock(readers->mutex);
  if (--snapshot_->reads_ == 0 && snapshot_->shared_ && snapshot_->guard_ == Guard::Pointers)
    snapshot_->watch_.start(*snapshot_->shared_, beforeWrite);
}

std::shared_ptr<EscapedStorage> EscapedStorage::watch(const c10::Storage& storage) {
  auto escaped = std::make_shared<EscapedStorage>(storage);
  const std::scoped_lock lock(readers->mutex);
  readers->entries[storage.unsafeGetStorageImpl()].escaped = escaped;
  return escaped;
}

EscapedStorage::~EscapedStorage() {
  const std::scoped_lock lock(readers->mutex);
  readers->eraseIfUnused(weak_._unsafe_get_target());
}

bool EscapedStorage::isOverwritten() const {
  const std::scoped_lock lock(readers->mutex);
  return static_cast<bool>(overwritten_);
}

// numpy may have the address of a storage that torch cannot resize.
WriteWatch::WriteWatch(const c10::Storage& storage) : weak_(storage.getWeakStorageImpl()) {
  c10::StorageImpl* address = storage.unsafeGetStorageImpl();
  const std::scoped_lock lock(readers->mutex);
  const Readers::Entry entry = readers->entries.lookup(address);
  isOn_ =
      storage.resizable() && entry.snapshot.expired() && !entry.watch && pointers_.start(*address);
  if (isOn_)
    readers->entries[address].watch = this;
}

WriteWatch::~WriteWatch() {
  const std::scoped_lock lock(readers->mutex);
  stop();
  readers->eraseIfUnused(weak_._unsafe_get_target());
}

c10::Storage WriteWatch::end() {
  std::unique_lock lock(readers->mutex);
  const bool isUnwritten = stop();
  lock.unlock();
  return isUnwritten ? c10::Storage(weak_.lock()) : c10::Storage();
}

bool WriteWatch::stop() {
  if (!std::exchange(isOn_, false))
    return false;
  readers->entries[weak_._unsafe_get_target()].watch = nullptr;
  return !weak_.expired() && !pointers_.stop(*weak_._unsafe_get_target());
}

} // namespace gradplan
