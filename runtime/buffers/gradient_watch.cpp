#include "runtime/buffers/gradient_watch.h"

#include "runtime/buffers/checksum.h"
#include "runtime/device/pointer_watch.h"

#include <llvm/ADT/DenseMap.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

namespace gradplan {
namespace {

int64_t checksumOnHost(const at::Tensor& tensor) {
  return checksum(tensor, tensor.device()).item<int64_t>();
}

/// Stands in for a parameter's post-accumulate hook during one accumulation. Only that place lies
/// between autograd's write and the trainer's code.
class WatchAgain final : public torch::autograd::PostAccumulateGradHook {
public:
  static void install(const at::Tensor& parameter) {
    auto& slot = torch::autograd::impl::post_acc_grad_hooks(parameter);
    auto hook = std::make_unique<WatchAgain>();
    hook->trainers_ = std::move(slot);
    slot = std::move(hook);
  }

  /// Puts the trainer's hook back. Returns the stand-in, if there was one.
  static std::unique_ptr<PostAccumulateGradHook> remove(const at::Tensor& parameter) {
    auto& slot = torch::autograd::impl::post_acc_grad_hooks(parameter);
    auto* const ours = dynamic_cast<WatchAgain*>(slot.get());
    return ours ? std::exchange(slot, std::move(ours->trainers_)) : nullptr;
  }

  // It runs without the lock, and so touches only the storage.
  void operator()(const at::Tensor& parameter) override {
    const auto self = remove(parameter);
    if (const at::Tensor& gradient = parameter.mutable_grad(); gradient.has_storage())
      PointerWatch().start(*gradient.storage().unsafeGetStorageImpl());
    (*torch::autograd::impl::post_acc_grad_hooks(parameter))(parameter);
  }

private:
  std::unique_ptr<PostAccumulateGradHook> trainers_;
};

} // namespace

/// A storage has room for one watch, which all gradients in it share, those of other wrappers too.
class GradientWatch::Storage : public std::enable_shared_from_this<Storage> {
public:
  explicit Storage(const c10::Storage& storage) : impl_(storage.getWeakStorageImpl()) {
    all()[impl_._unsafe_get_target()] = this;
  }
  ~Storage() {
    all().erase(impl_._unsafe_get_target());
    if (const auto impl = impl_.lock())
      pointer_.stop(*impl);
  }
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;

  static Storage* of(const at::Tensor& tensor) {
    return !all().empty() && tensor.defined() && tensor.has_storage()
               ? all().lookup(tensor.storage().unsafeGetStorageImpl())
               : nullptr;
  }

  /// Counts the times that it has been found written. Call these while a tensor holds it.
  uint64_t writes() {
    if (pointer_.wasTaken(*impl_._unsafe_get_target())) {
      writes_ += 1;
      restart();
    }
    return writes_;
  }
  /// Returns false if it cannot be watched.
  bool restart() {
    pointer_.stop(*impl_._unsafe_get_target());
    return pointer_.start(*impl_._unsafe_get_target());
  }

private:
  // Never destroyed: wrappers may outlive static destructors.
  static llvm::DenseMap<const c10::StorageImpl*, Storage*>& all() {
    static auto* const watched = new llvm::DenseMap<const c10::StorageImpl*, Storage*>;
    return *watched;
  }

  /// Weak, since whether a gradient's memory is shared is read from its count of references.
  c10::weak_intrusive_ptr<c10::StorageImpl> impl_;
  PointerWatch pointer_;
  uint64_t writes_ = 0;
};

GradientWatch::GradientWatch(const at::Tensor& tensor, bool byValue)
    : offset_(tensor.storage_offset()) {
  Storage* const known = Storage::of(tensor);
  storage_ = known ? known->shared_from_this() : std::make_shared<Storage>(tensor.storage());
  writes_ = storage_->writes();
  // numpy keeps the address of memory that it shares, and such memory cannot be resized.
  if (!storage_->restart() || byValue || (tensor.is_cpu() && !tensor.storage().resizable())) {
    checksum_ = checksumOnHost(tensor);
    storage_->restart();
  }
}

bool GradientWatch::mayBeWritten(const at::Tensor& tensor) const {
  return Storage::of(tensor) != storage_.get() || tensor.storage_offset() != offset_ ||
         storage_->writes() != writes_;
}

bool GradientWatch::hasOtherValues(const at::Tensor& tensor) const {
  if (!checksum_)
    return false;
  const bool differs = checksumOnHost(tensor) != checksum_;
  storage_->restart();
  return differs;
}

void GradientWatch::beforeKnownAccess(const at::Tensor& tensor) {
  if (Storage* storage = Storage::of(tensor))
    storage->writes();
}

void GradientWatch::afterKnownAccess(const at::Tensor& tensor) {
  if (Storage* storage = Storage::of(tensor))
    storage->restart();
}

void GradientWatch::beforeAccumulating(const at::Tensor& parameter) {
  if (Storage* storage = Storage::of(parameter.mutable_grad())) {
    storage->writes();
    WatchAgain::remove(parameter); // An accumulation that threw has left it.
    if (torch::autograd::impl::post_acc_grad_hooks(parameter))
      WatchAgain::install(parameter);
  }
}

void GradientWatch::afterAccumulating(const at::Tensor& parameter) {
  namespace autograd = torch::autograd::impl;
  WatchAgain::remove(parameter);
  Storage* const storage = Storage::of(parameter.mutable_grad());
  // Any hook but ours may have written elsewhere in the storage.
  if (storage && !autograd::post_acc_grad_hooks(parameter) && parameter.requires_grad() &&
      autograd::grad_accumulator(parameter)->post_hooks().size() == 1)
    storage->restart();
}

} // namespace gradplan
