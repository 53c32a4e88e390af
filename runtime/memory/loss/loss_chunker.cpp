#include "runtime/memory/loss/loss_chunker.h"

#include "planner/ir/error.h"
#include "planner/report/words.h"
#include "runtime/memory/record/segment_scope.h"

#include <ATen/autocast_mode.h>
#include <ATen/ops/cross_entropy_loss_native.h>
#include <ATen/ops/to_native.h>
#include <llvm/ADT/SetVector.h>
#include <torch/library.h>

#include <cmath>

namespace gradplan {
namespace {

/// A large cast from half precision to float32, which a loss may follow. It keeps nothing alive.
class Widening {
public:
  Widening(const at::Tensor& source, const at::Tensor& result)
      : geometry_(source), source_(source.storage()), result_(result.storage()) {}

  /// The same elements of the source, if `view` is of the result and neither has been written to.
  std::optional<at::Tensor> narrowed(const at::Tensor& view) {
    const c10::Storage source = source_.end();
    const c10::Storage result = result_.end();
    // Saving a slice would keep all of its storage alive.
    if (!source || !result || !result.is_alias_of(view.storage()) ||
        view.scalar_type() != at::kFloat || source.nbytes() > result.nbytes())
      return std::nullopt;
    Geometry geometry(view);
    geometry.dtype = geometry_.dtype;
    geometry.offset += geometry_.offset;
    return geometry.over(source);
  }

private:
  Geometry geometry_;
  WriteWatch source_;
  WriteWatch result_;
};

thread_local std::weak_ptr<LossChunker> latestChunker;
thread_local std::unique_ptr<Widening> latestWidening;

// A checkpoint expects its recompute to save the same tensors, and a tape records only operators.
bool mayChunkHere() {
  return !latestChunker.expired() && SegmentScope::canBegin() && !SegmentScope::isInSegment() &&
         !SegmentScope::hasOtherHooks();
}

at::Tensor castKernel(const at::Tensor& source, at::ScalarType type, bool nonBlocking, bool copy,
                      std::optional<at::MemoryFormat> format) {
  at::Tensor result = at::native::to(source, type, nonBlocking, copy, format);
  if (type == at::kFloat &&
      (source.scalar_type() == at::kHalf || source.scalar_type() == at::kBFloat16) &&
      result.requires_grad() && isPlain(source) && isPlain(result) &&
      result.numel() >= kLeastChunkedLogits && result.strides() == source.strides() &&
      mayChunkHere()) {
    latestWidening = nullptr; // It may be watching the same source.
    latestWidening = std::make_unique<Widening>(source, result);
  }
  return result;
}

at::Tensor lossKernel(const at::Tensor& input, const at::Tensor& target,
                      const std::optional<at::Tensor>& weight, int64_t reduction,
                      c10::SymInt ignoreIndex, double smoothing) {
  const std::shared_ptr<LossChunker> chunker = latestChunker.lock();
  if (chunker && !ignoreIndex.is_symbolic() && mayChunkHere()) {
    const CrossEntropy call{
        input,    target, weight.value_or(at::Tensor()), reduction, ignoreIndex.expect_int(),
        smoothing};
    if (call.canRunInChunks()) {
      const std::unique_ptr<Widening> widening = std::move(latestWidening);
      return chunker->run(call, widening ? widening->narrowed(input).value_or(input) : input);
    }
  }
  return at::native::cross_entropy_loss_symint(input, target, weight, reduction,
                                               std::move(ignoreIndex), smoothing);
}

// Both operators are compositions, so a kernel at autograd's key stands in for the whole of one.
template <auto Kernel>
void replaceComposition(const c10::OperatorName& name, c10::BackendComponent backend) {
  const auto keyOf = [&](c10::DispatchKey functionality) {
    return c10::toRuntimePerBackendFunctionalityKey(functionality, backend);
  };
  const c10::DispatchKey key = keyOf(c10::DispatchKey::AutogradFunctionality);
  const c10::OperatorHandle op =
      c10::Dispatcher::singleton().findSchemaOrThrow(name.name.c_str(), name.overload_name.c_str());
  if (op.hasKernelForDispatchKey(key) || op.hasKernelForDispatchKey(keyOf(c10::DispatchKey::Dense)))
    return;
  // Never destroyed: other threads may be inside the dispatcher when the process exits.
  static auto* const libraries = new std::deque<torch::Library>;
  libraries->emplace_back(torch::Library::IMPL, "aten", key, __FILE__, __LINE__)
      .impl(c10::toString(name).c_str(), Kernel);
}

/// torch makes the log-softmax, and for smoothing its product with the weights.
int64_t copiesInForward(const CrossEntropy& call) {
  return call.smoothing > 0 && call.weight.defined() ? 2 : 1;
}

/// torch holds the log-softmax, its gradient and the input's.
int64_t copiesInBackward(const CrossEntropy& call) {
  // A GPU's autocast casts the log-softmax and not the input, so two of the three are float32.
  if (call.input.itemsize() == 2 && !call.input.is_meta() &&
      at::autocast::is_autocast_enabled(call.input.device().type()))
    return call.smoothing > 0 ? 6 : 5;
  return 3;
}

int64_t bytesIn(const WeakStorage& storage) {
  return static_cast<int64_t>(storage._unsafe_get_target()->nbytes());
}

} // namespace

LossChunker::LossChunker(const at::Tensor& weight, std::shared_ptr<MemoryTracker> tracker)
    : device_(weight.device()), tracker_(std::move(tracker)) {
  static std::mutex registering;
  const std::scoped_lock lock(registering);
  const c10::BackendComponent backend = weight.key_set().highestBackendKey();
  replaceComposition<castKernel>({"aten::to", "dtype"}, backend);
  replaceComposition<lossKernel>({"aten::cross_entropy_loss", ""}, backend);
}

void LossChunker::beginForward(std::shared_ptr<const WeightIndex> weights) {
  latestChunker = weak_from_this();
  latestWidening = nullptr;
  const std::scoped_lock lock(mutex_);
  weights_ = std::move(weights);
  if (std::exchange(hasReachedBackward_, false) || tracker_->isBetweenSteps())
    reason_.clear();
}

void LossChunker::remove() {
  const std::scoped_lock lock(mutex_);
  weights_ = nullptr;
}

at::Tensor LossChunker::run(const CrossEntropy& call, const at::Tensor& logits) {
  Call found{tracker_->status().level,
             static_cast<int64_t>(call.input.nbytes()),
             copiesInForward(call),
             copiesInBackward(call),
             call.input.storage().getWeakStorageImpl(),
             logits.storage().getWeakStorageImpl()};
  const engine::Node* node = call.input.grad_fn().get();
  std::unique_lock lock(mutex_);
  const bool usesChunks =
      call.input.device() == device_ && isOfTheModel(node) && choosesChunks(found);
  lock.unlock();
  if (!usesChunks)
    return call.runWhole();
  return call.runInChunks(logits, [weak = weak_from_this(), found = std::move(found)] {
    if (const std::shared_ptr<LossChunker> self = weak.lock())
      self->noteBackward(found);
  });
}

// After a backward, the loss may be that of another model, which has no budget.
bool LossChunker::isOfTheModel(const engine::Node* input) const {
  if (!weights_)
    return false;
  if (!hasReachedBackward_ && !tracker_->isBetweenSteps())
    return true;
  llvm::SetVector<const engine::Node*> nodes;
  nodes.insert(input);
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (!nodes[i])
      continue;
    if (engine::accumulatedLeaf(nodes[i]) && isPlain(engine::leafOf(*nodes[i])) &&
        weights_->find(engine::leafOf(*nodes[i]).storage()))
      return true;
    for (const torch::autograd::Edge& edge : nodes[i]->next_edges())
      nodes.insert(edge.function.get());
  }
  return false;
}

bool LossChunker::choosesChunks(const Call& call) {
  latestLevel_ = call.level;
  if (!tracker_->hasMeter()) {
    reason_ = "as the memory in use is not counted";
    return true;
  }
  const MemoryTracker::Status status = tracker_->status();
  if ((isFirstStep_ && status.isInFirstStep) || status.repeatsFirstStep) {
    reason_ = "as in every first step";
    return true;
  }
  // A step may keep logits that earlier steps let go of.
  const int64_t least = tracker_->leastBudget().value_or(0);
  if (const auto whole = std::exchange(latestWhole_, std::nullopt); whole && least > whole->second)
    overshoot_ += least - whole->first;

  const int64_t freed = std::llround(freedShare_.value_or(0) * static_cast<double>(call.bytes));
  const int64_t inBackward = growth_ - freed + (call.copiesInBackward * call.bytes);
  const int64_t peak =
      call.level + std::max(call.copiesInForward * call.bytes, inBackward) + overshoot_;
  if (peak > status.limit) {
    reason_ = compose("as the step would otherwise need about {0}", sizeInWords(peak));
    return true;
  }
  latestWhole_ = {peak, least};
  return false;
}

void LossChunker::noteBackward(const Call& call) {
  const MemoryTracker::Status status = tracker_->status();
  // The node has one reference to what it has saved, where a whole loss has none.
  const int64_t onlySaved = call.saved.use_count() <= 1 ? bytesIn(call.saved) : 0;
  const int64_t freed = call.input != call.saved && call.input.expired() ? bytesIn(call.input) : 0;
  const double share = static_cast<double>(onlySaved + freed) / static_cast<double>(call.bytes);
  const int64_t wholePeak = status.level - onlySaved + (call.copiesInBackward * call.bytes);

  const std::scoped_lock lock(mutex_);
  if (std::exchange(isFirstStep_, false) && wholePeak <= status.limit)
    tracker_->expectAtLoss(wholePeak);
  freedShare_ = std::min(share, freedShare_.value_or(share));
  if (!std::exchange(hasReachedBackward_, true))
    growth_ = 0;
  growth_ = std::max({growth_, status.level + freed - call.level, latestLevel_ - call.level});
}

std::string LossChunker::whyInChunks() {
  const std::scoped_lock lock(mutex_);
  return reason_;
}

} // namespace gradplan
