#include "runtime/buffers/bucket_buffer.h"

#include "planner/trace/model.h"
#include "runtime/buffers/pack.h"

#include <ATen/record_function.h>
#include <c10/util/strides.h>
#include <llvm/ADT/STLExtras.h>

namespace gradplan {

at::DimVector gradientStrides(const at::Tensor& parameter) {
  return parameter.is_non_overlapping_and_dense() ? at::DimVector(parameter.strides())
                                                  : c10::contiguous_strides(parameter.sizes());
}

BucketBuffer::BucketBuffer(llvm::ArrayRef<Gradient*> gradients, const BufferOptions& options)
    : asViews_(options.asViews), mayWorkInPlace_(options.mayWorkInPlace) {
  const at::Tensor& first = gradients.front()->parameter();
  options_ = at::dtype(gradientType(first)).device(first.device());
  const size_t elementBytes = options_.dtype().itemsize();
  if (options.wireType && at::isFloatingType(gradientType(first)) &&
      c10::elementSize(*options.wireType) < elementBytes)
    wireType_ = options.wireType;

  const size_t step = options.isAligned ? llvm::divideCeil(kSlotAlignment, elementBytes) : 1;
  for (Gradient* gradient : gradients) {
    const at::Tensor& parameter = gradient->parameter();
    slots_.push_back({gradient, at::DimVector(parameter.sizes()), gradientStrides(parameter),
                      static_cast<int64_t>(llvm::alignTo(elements_, step))});
    elements_ = slots_.back().offset + parameter.numel();
    gradientElements_ += parameter.numel();
  }
  pieceLength_ = pieceLength(elements_, wireElementBytes(), options.capBytes, options.pieces);
}

int64_t BucketBuffer::wireElementBytes() const {
  return c10::elementSize(wireType_.value_or(options_.dtype().toScalarType()));
}

// Gradients that are to be views move in at once, which frees the memory that they were in.
void BucketBuffer::reserve() {
  if (flat_.defined())
    return;
  const c10::DeviceGuard device(options_.device());
  for (const Slot& slot : slots_) {
    if (std::optional<SplitTable>& table = slot.gradient->table)
      table->reserve(slot.sizes, options_);
  }
  allocate();
  for (size_t i = 0; asViews_ && i < slots_.size(); ++i) {
    if (mayReside(i))
      slots_[i].gradient->resideIn(views_[i]);
  }
}

void BucketBuffer::release() {
  if (!isFree(0))
    return;
  flat_.reset();
  wire_.reset();
  views_.clear();
  pieces_.clear();
}

// Nothing changes unless there is memory for all of it.
void BucketBuffer::allocate() {
  const c10::InferenceMode writable(false);
  at::Tensor flat = at::empty({elements_}, options_);
  if (wireType_)
    wire_ = at::empty({elements_}, options_.dtype(wireType_));
  flat_ = std::move(flat);
  useOnCurrentStream();
  if (elements_ > gradientElements_)
    flat_.zero_(); // The gaps travel too, and must not look like NaNs.
  divide();
}

bool BucketBuffer::workInPlace() {
  const Slot& slot = slots_.front();
  const at::Tensor& value = slot.gradient->value();
  if (!mayWorkInPlace_ || slots_.size() > 1 || wireType_ || !slot.gradient->isPlain() ||
      value.storage().use_count() > 1 || value.storage_offset() != 0 ||
      value.sizes() != at::IntArrayRef(slot.sizes) ||
      value.strides() != at::IntArrayRef(slot.strides))
    return false;
  flat_ = value.variable_data().as_strided({elements_}, {1});
  divide();
  return true;
}

void BucketBuffer::divide() {
  views_.clear();
  for (const Slot& slot : slots_)
    views_.push_back(flat_.as_strided(slot.sizes, slot.strides, slot.offset));
  const at::Tensor& sent = wireType_ ? wire_ : flat_;
  pieces_ = elements_ == 0 ? std::vector<at::Tensor>() : sent.split(pieceLength_);
  ownReferences_ = flat_.storage().use_count();
}

void BucketBuffer::useOnCurrentStream() {
  flatOrder_.use(flat_);
  if (wireType_)
    wireOrder_.use(wire_);
}

bool BucketBuffer::isFree(size_t residents) const {
  return flat_.defined() &&
         (!asViews_ || (flat_.storage().use_count() == ownReferences_ + residents &&
                        flat_.storage().nbytes() == flat_.nbytes()));
}

void BucketBuffer::launch(const Channel& channel) {
  RECORD_USER_SCOPE("gradplan::bucket");
  const c10::DeviceGuard device(options_.device());
  awaitCollectives(channel); // An abandoned round leaves them running.
  // Scaling before the sum keeps half-precision gradients from overflowing.
  pack(channel.share());
  if (wireType_)
    wire_.copy_(flat_);
  for (const at::Tensor& piece : pieces_)
    works_.push_back(channel.reduce(piece));
}

const at::Tensor& BucketBuffer::pack(double scale) {
  const c10::DeviceGuard device(options_.device());
  if (workInPlace()) {
    awaitContributions();
    return flat_.mul_(scale);
  }
  size_t residents = 0;
  for (size_t i = 0; asViews_ && i < views_.size(); ++i)
    residents += mayReside(i) && slots_[i].gradient->value().is_set_to(views_[i]) ? 1 : 0;
  // A view that the trainer has kept beyond `zero_grad()` keeps the memory too.
  if (!isFree(residents))
    allocate();
  useOnCurrentStream();
  awaitContributions();

  std::vector<at::Tensor> sources(slots_.size());
  hadMisfit_ = false;
  for (size_t i = 0; i < slots_.size(); ++i) {
    Gradient& gradient = *slots_[i].gradient;
    if (fits(slots_[i]))
      sources[i] = movesIn(i) ? gradient.moveInto(views_[i]) : gradient.takeForPacking();
    else
      hadMisfit_ = true;
  }
  packScaled(flat_, views_, sources, scale);
  return flat_;
}

// The throw may have been for lack of memory.
void BucketBuffer::launchBlank(const Channel& channel, at::Tensor& spare) {
  const c10::DeviceGuard device(options_.device());
  awaitCollectives(channel);
  if (wire_.defined() || isFree(0)) {
    useOnCurrentStream();
    (wireType_ ? wire_ : flat_).zero_();
    for (const at::Tensor& piece : pieces_)
      works_.push_back(channel.reduce(piece));
    return;
  }
  const at::TensorOptions sent = wireType_ ? options_.dtype(wireType_) : options_;
  const int64_t longest = std::min(pieceLength_, elements_);
  if (!spare.defined() || spare.numel() < longest || spare.dtype() != sent.dtype() ||
      spare.device() != sent.device())
    spare = at::zeros({longest}, sent);
  for (int64_t left = elements_; left > 0; left -= pieceLength_)
    works_.push_back(channel.reduce(spare.narrow(0, 0, std::min(left, pieceLength_))));
}

void BucketBuffer::awaitCollectives(const Channel& channel) {
  for (const Work& work : works_)
    channel.wait(work);
  works_.clear();
}

void BucketBuffer::wait(const Channel& channel) {
  awaitCollectives(channel);
  useOnCurrentStream();
  if (wireType_)
    flat_.copy_(wire_);
}

void BucketBuffer::publish(llvm::ArrayRef<size_t> indices) {
  std::vector<at::Tensor> targets;
  std::vector<at::Tensor> means;
  for (const size_t index : indices) {
    Gradient& gradient = *slots_[index].gradient;
    if (mayWorkInPlace_ && gradient.isDense() && gradient.value().is_alias_of(flat_)) {
      gradient.value().unsafeGetTensorImpl()->bump_version();
    } else if (gradient.takesPlainCopyOf(views_[index])) {
      targets.push_back(gradient.value());
      means.push_back(views_[index]);
    } else {
      gradient.publish(views_[index], /*mayBorrow=*/movesIn(index));
    }
  }
  unpack(targets, means);
}

bool BucketBuffer::movesIn(size_t index) const {
  return asViews_ && !slots_[index].gradient->isCopied;
}

bool BucketBuffer::mayReside(size_t index) const {
  const Gradient& gradient = *slots_[index].gradient;
  return holdsOnlyCopy(index) && gradient.isDense() && gradient.canMove();
}

bool BucketBuffer::isStuck() const {
  return llvm::any_of(works_,
                      [](const Work& work) { return !work->isCompleted() || work->exception(); });
}

void BucketBuffer::whenDone(std::function<void()> callback) const {
  if (!works_.empty())
    works_.back()->getFuture()->addCallback(
        [callback = std::move(callback)](c10::ivalue::Future& /*done*/) { callback(); });
}

bool BucketBuffer::fits(const Slot& slot) const {
  const at::Tensor& parameter = slot.gradient->parameter();
  return gradientType(parameter) == options_.dtype() && parameter.device() == options_.device() &&
         parameter.sizes() == at::IntArrayRef(slot.sizes) &&
         (parameter.strides() == at::IntArrayRef(slot.strides) ||
          gradientStrides(parameter) == slot.strides);
}

// Backward nodes run on the streams of their forwards, which need not be the one that packs.
void BucketBuffer::awaitContributions() const {
  if (options_.device().is_cpu())
    return;
  const c10::Stream packing = currentStream(options_.device());
  llvm::SmallVector<c10::Stream> awaited;
  for (const Slot& slot : slots_) {
    const std::optional<c10::Stream> producing = slot.gradient->handTo(packing);
    if (producing && !llvm::is_contained(awaited, *producing))
      waitForStream(packing, awaited.emplace_back(*producing));
  }
}

} // namespace gradplan
