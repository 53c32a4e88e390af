#include "runtime/buffers/gradient_buffers.h"

#include "passes/model_state.h"
#include "runtime/buffers/checksum.h"
#include "runtime/buffers/sparse.h"

#include <llvm/ADT/Sequence.h>

#include <deque>

namespace gradplan {
namespace {

GradientState::Layout layoutOf(const Gradient& gradient) {
  using enum GradientState::Layout;
  if (gradient.isDense() || gradient.isInBucket())
    return Dense;
  if (gradient.isSparse())
    return Sparse;
  return gradient.value().defined() ? Unsupported : Missing;
}

} // namespace

GradientBuffers::GradientBuffers(const Model& model, const Weights& weights,
                                 BufferSettings settings)
    : settings(std::move(settings)), model_(model), weights_(weights) {
  gradients_.reserve(model.size());
  for (ParameterId id = 0; id < model.size(); ++id)
    gradients_.emplace_back(model.tensor(id), sharedVersions_);
}

void GradientBuffers::adopt(ParameterId id) {
  buckets_.clear(); // They point at the gradients.
  Gradient gradient(model_.tensor(id), sharedVersions_);
  gradient.afterContribution(/*adds=*/gradient.value().defined());
  if (id == gradients_.size())
    gradients_.push_back(std::move(gradient));
  else
    gradients_[id] = std::move(gradient);
}

void GradientBuffers::follow(const Program& program) {
  buckets_.clear();
  isLazy_ = settings.lazyBuckets || program.hasLazyBuckets;
  for (const Bucket& bucket : program.buckets) {
    const BufferOptions options{.asViews = settings.gradientsAsViews, .pieces = bucket.pieces};
    buckets_.push_back({bucket.parameters(), layOut(bucket.parameters(), options)});
  }
  for (const TableLayout& split : std::exchange(splitTables_, {}))
    gradients_[split.table].table.reset();
  for (const RowExchange& rows : program.rowExchanges) {
    gradients_[rows.table].table.emplace();
    gradients_[rows.table].isCopied = true;
    splitTables_.push_back({rows.table, weights_.describeLayout(rows.table)});
  }
}

llvm::SmallVector<Gradient*> GradientBuffers::gradientsOf(const ParameterIds& ids) {
  return llvm::to_vector(llvm::map_range(ids, [&](ParameterId id) { return &gradients_[id]; }));
}

BucketBuffer GradientBuffers::layOut(const ParameterIds& ids, BufferOptions options) {
  options.capBytes = settings.capBytes;
  options.wireType = settings.wireType;
  return {gradientsOf(ids), options};
}

void GradientBuffers::reserveMemory() {
  if (isLazy_) {
    releaseLazyMemory(); // Gradients that were views may have gone since the round.
    return;
  }
  for (PlannedBucket& bucket : buckets_)
    bucket.buffer.reserve();
}

void GradientBuffers::releaseLazyMemory() {
  for (PlannedBucket& bucket : buckets_)
    bucket.buffer.release();
  for (const TableLayout& split : splitTables_)
    gradients_[split.table].table.emplace();
}

GradientState GradientBuffers::inspect(ParameterId id) const {
  const Gradient& gradient = gradients_[id];
  return {.layout = layoutOf(gradient),
          .isTrainable = gradient.parameter().requires_grad(),
          .hasContribution = gradient.hasContribution(),
          .hasChanged = gradient.hasChanged(),
          .hasChangedSinceLaunch = gradient.hasChangedSincePacked(),
          .mayBeWrittenSinceLaunch = gradient.mayBeWrittenUnseen(),
          .needsCopy = settings.gradientsAsViews && !gradient.canMove(),
          .isCopied = gradient.isCopied};
}

bool GradientBuffers::hadMisfit(size_t launchedBuckets) const {
  return llvm::any_of(splitTables_,
                      [&](const TableLayout& split) {
                        return weights_.describeLayout(split.table) != split.layout;
                      }) ||
         std::any_of(buckets_.data(), buckets_.data() + launchedBuckets,
                     [](const PlannedBucket& bucket) { return bucket.buffer.hadMisfit(); });
}

std::string GradientBuffers::describeCompression() const {
  if (settings.commHook)
    return "a communication hook\n";
  return settings.wireType ? c10::str("compression to ", *settings.wireType, "\n")
                           : "no communication hook\n";
}

void GradientBuffers::launch(size_t bucket, bool blank) {
  const at::NoGradGuard noGrad;
  std::function<void()> whenDone = watchLaunch ? watchLaunch(bucket) : nullptr;
  auto& [parameters, buffer] = buckets_[bucket];
  if (blank) {
    buffer.launchBlank(*channel, spare_);
  } else {
    for (const ParameterId id : parameters)
      gradients_[id].beforeLaunch();
    buffer.launch(*channel);
    for (const ParameterId id : parameters) {
      gradients_[id].afterLaunch();
      gradients_[id].watchForWrites();
    }
  }
  bytesSent_ += buffer.wireBytes();
  if (whenDone)
    buffer.whenDone(std::move(whenDone));
}

void GradientBuffers::finishBucket(size_t bucket, llvm::ArrayRef<Route> routes) {
  auto& [parameters, buffer] = buckets_[bucket];
  buffer.wait(*channel);
  llvm::SmallVector<size_t> arrived;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const ParameterId id = parameters[i];
    gradients_[id].stopWatching();
    if (routes[id] == Route::Bucket) {
      if (auto& table = gradients_[id].table)
        sendRows(id, *table, buffer.mean(i));
      arrived.push_back(i);
    } else if (routes[id] == Route::Untouched) {
      gradients_[id].moveBack();
    } else if (buffer.holdsOnlyCopy(i)) {
      remainders_[id] = buffer.mean(i);
    }
  }
  buffer.publish(arrived);
}

// A repair averages whatever `.grad` holds. That is the whole local gradient, unless the bucket
// took its first part away.
void GradientBuffers::repair(llvm::ArrayRef<ParameterIds> packs, bool frugal) {
  std::deque<BucketBuffer> inFlight;
  for (size_t begun = 0; const ParameterIds& ids : packs) {
    for (; begun < packs.size() && inFlight.size() < kBuffersInFlight; ++begun) {
      for (const ParameterId id : packs[begun])
        clearTable(id); // Or the repair would carry parts that `.grad` never got.
      inFlight.push_back(layOut(packs[begun], {.mayWorkInPlace = frugal}));
      inFlight.back().launch(*channel);
    }
    BucketBuffer& buffer = inFlight.front();
    buffer.wait(*channel);
    for (size_t i = 0; i < ids.size(); ++i) {
      if (const at::Tensor remainder = remainders_.lookup(ids[i]); remainders_.erase(ids[i]))
        buffer.mean(i).add_(remainder);
    }
    buffer.publish(llvm::to_vector(llvm::seq<size_t>(0, ids.size())));
    bytesSent_ += buffer.wireBytes();
    inFlight.pop_front();
  }
}

void GradientBuffers::runCommHook(const ParameterIds& ids) {
  bytesSent_ += hooked_.average(*channel, settings, model_, ids, gradients_);
}

// Rows that no rank sends are zero on all of them, so the mean can take the gradient's own place.
void GradientBuffers::averageRows(ParameterId table) {
  Gradient& gradient = gradients_[table];
  const at::Tensor& parameter = gradient.parameter();
  const auto options = at::dtype(gradientType(parameter)).device(parameter.device());
  const at::Tensor& local = gradient.value();
  const bool inPlace =
      gradient.isDense() && local.storage().use_count() == 1 && local.dtype() == options.dtype();
  const at::Tensor mean =
      inPlace ? local
              : at::empty_strided(parameter.sizes(), gradientStrides(parameter), options).zero_();
  SplitTable nothingSent;
  sendRows(table, nothingSent, mean);
  if (!inPlace)
    gradient.publish(mean, /*mayBorrow=*/true);
}

void GradientBuffers::sendRows(ParameterId id, SplitTable& table, const at::Tensor& mean) {
  const int64_t rows =
      table.sendChangedRows(*channel, gradients_[id].denseValue(), mean, settings.capBytes);
  const int64_t maskBytes = mean.size(0);
  bytesSent_ += maskBytes + (rows * mean.size(1) * mean.element_size());
  if (2 * rows > mean.size(0))
    crowdedTables_.push_back(id);
}

void GradientBuffers::averageSparse(const ParameterIds& ids) {
  bytesSent_ += gradplan::averageSparse(*channel, gradientsOf(ids));
}

ParameterIds GradientBuffers::findDiffering(const ParameterIds& unchanged) const {
  std::vector<at::Tensor> values(unchanged.size());
  llvm::transform(unchanged, values.begin(),
                  [&](ParameterId id) { return gradients_[id].unchangedValue(); });
  return compareOverRanks(*channel, unchanged, values, model_.device());
}

void GradientBuffers::setAside() {
  for (ParameterId id = 0; id < model_.size(); ++id) {
    at::Tensor own = std::exchange(model_.tensor(id).mutable_grad(), {});
    if (id == setAside_.size())
      setAside_.push_back(std::move(own));
    gradients_[id].settle();
  }
}

void GradientBuffers::restore() {
  for (ParameterId id = 0; id < setAside_.size(); ++id)
    model_.tensor(id).mutable_grad() = setAside_[id];
  setAside_.clear();
}

void GradientBuffers::endPass() {
  spare_.reset();
  crowdedTables_.clear();
  remainders_.clear();
  llvm::for_each(gradients_, std::mem_fn(&Gradient::stopWatching));
  if (settings.gradientsAsViews)
    llvm::for_each(gradients_, std::mem_fn(&Gradient::dropMoved));
  for (const TableLayout& split : splitTables_)
    clearTable(split.table);
  sharedVersions_.clear();
  if (isLazy_)
    releaseLazyMemory();
}

void GradientBuffers::clearTable(ParameterId id) {
  if (auto& table = gradients_[id].table)
    table->clear();
}

} // namespace gradplan
