#include "runtime/torch/reducer.h"

#include "passes/passes.h"
#include "planner/ir/error.h"
#include "runtime/torch/agreement.h"
#include "runtime/torch/checksum.h"
#include "runtime/torch/sparse.h"

#include <llvm/ADT/Sequence.h>

namespace gradplan {

Reducer::Reducer(const Model& model, const Options& options)
    : model_(model), options_(options), progress_(model.size()) {
  gradients_.reserve(model.size());
  for (ParameterId id = 0; id < model.size(); ++id)
    gradients_.emplace_back(model.tensor(id), sharedVersions_);
}

void Reducer::follow(const Schedule& plan) {
  std::optional<Schedule> countsAlone;
  if (options_.deferredCommHook)
    countsAlone = Schedule{.parameters = plan.parameters, .completions = plan.completions};
  const Schedule& schedule = countsAlone ? *countsAlone : plan;
  progress_.follow(schedule);
  buckets_.clear();
  for (const Bucket& bucket : schedule.buckets)
    buckets_.push_back(layOut(bucket, options_.gradientsAsViews));
  for (const ParameterId id : std::exchange(splitTables_, {}))
    gradients_[id].table.reset();
  tableLayouts_.clear();
  for (const Table& table : schedule.tables) {
    if (!table.split)
      continue;
    gradients_[table.parameter].table.emplace();
    gradients_[table.parameter].pinned = true;
    splitTables_.push_back(table.parameter);
    tableLayouts_.push_back(layoutOf(table.parameter));
  }
}

void Reducer::releaseLazyMemory() {
  for (BucketSlab& bucket : buckets_)
    bucket.slab.release();
  for (const ParameterId id : splitTables_)
    gradients_[id].table.emplace();
}

void Reducer::reserveMemory() {
  if (options_.lazyBuckets) {
    releaseLazyMemory(); // Gradients that were views may have gone since the round.
    return;
  }
  for (BucketSlab& bucket : buckets_)
    bucket.slab.reserve();
}

void Reducer::endPass() {
  spare_.reset();
  crowdedTables_.clear();
  if (options_.gradientsAsViews)
    llvm::for_each(gradients_, std::mem_fn(&Gradient::dropMoved));
  for (const ParameterId id : splitTables_)
    clearTable(id);
  sharedVersions_.clear();
  if (options_.lazyBuckets)
    releaseLazyMemory();
}

void Reducer::clearTable(ParameterId id) {
  if (auto& table = gradients_[id].table)
    table->clear();
}

Reducer::BucketSlab Reducer::layOut(const Bucket& bucket, bool asViews) {
  llvm::SmallVector<Gradient*> members;
  for (const ParameterId id : bucket.parameters)
    members.push_back(&gradients_[id]);
  return {bucket.parameters, Slab(members, {.asViews = asViews,
                                            .pieces = bucket.pieces,
                                            .capBytes = options_.bucketCapBytes,
                                            .wireType = options_.wireType})};
}

void Reducer::launch(const Channel& channel, size_t bucket, bool blank) {
  Slab& slab = buckets_[bucket].slab;
  blank ? slab.launchBlank(channel, spare_) : slab.launch(channel);
  bytesSent_ += slab.wireBytes();
}

std::string Reducer::nameBucket(size_t bucket) const {
  const ParameterIds& ids = buckets_[bucket].parameters;
  return compose("bucket {0} ('{1}'{2})", bucket, model_.name(ids.front()),
                 ids.size() > 1 ? compose(" and {0} more", ids.size() - 1) : "");
}

Report Reducer::report() const {
  const bool misfit = hadMisfit();
  Report report{.wrapper = misfit ? uint8_t{kReshaped} : uint8_t{0}};
  report.layouts = Vote(layoutDigest());
  report.gradients.reserve(gradients_.size());
  for (ParameterId id = 0; id < gradients_.size(); ++id)
    report.gradients.push_back(factsOf(id, misfit));
  return report;
}

uint8_t Reducer::factsOf(ParameterId id, bool misfit) const {
  const Gradient& gradient = gradients_[id];
  const bool changed = gradient.hasChanged();
  const bool pinned = options_.gradientsAsViews && !gradient.canMove();
  // Nothing is late for a split table: its changed rows follow in any case.
  const bool late = gradient.table
                        ? misfit
                        : progress_.wasLaunched(id) &&
                              (progress_.isLate(id) || misfit || gradient.hasChangedSincePacked());
  // Missing its bucket for being newly pinned is no fault of the plan.
  const bool overdue = late && (!pinned || gradient.pinned || progress_.isLate(id));
  const bool unplanned = !progress_.isPlanned(id) && changed && gradient.value().defined();
  const bool miscounted = progress_.contributions(id) != progress_.plannedContributions(id);
  return (gradient.isDense() || gradient.isInBucket() ? kDense : 0) |
         (gradient.isSparse() ? kSparse : 0) | (changed ? kChanged : 0) | (late ? kLate : 0) |
         (overdue || unplanned || miscounted ? kOffPlan : 0) |
         (gradient.parameter().requires_grad() ? kTrainable : 0) | (pinned ? kPinned : 0);
}

bool Reducer::hadMisfit() const {
  for (size_t i = 0; i < splitTables_.size(); ++i) {
    if (layoutOf(splitTables_[i]) != tableLayouts_[i])
      return true;
  }
  return std::any_of(buckets_.data(), buckets_.data() + progress_.launched(),
                     [](const BucketSlab& bucket) { return bucket.slab.hadMisfit(); });
}

uint64_t Reducer::layoutDigest() const {
  uint64_t all = options_.deferredCommHook ? 1 : 0;
  const auto add = [&](auto value) { all = digest(all + static_cast<uint64_t>(value)); };
  add(options_.wireType.value_or(at::ScalarType::Undefined));
  for (const Gradient& gradient : gradients_) {
    const at::Tensor& parameter = gradient.parameter();
    add(gradientType(parameter));
    add(parameter.device().index() - model_.device().index());
    if (parameter.layout() == at::kStrided && !parameter.is_nested()) {
      llvm::for_each(parameter.sizes(), add);
      llvm::for_each(parameter.strides(), add);
    }
  }
  return all;
}

void Reducer::requireSameLayouts(const Channel& channel, llvm::ArrayRef<ParameterId> ids) const {
  const std::vector<Parameter> parameters = model_.describe();
  std::string layouts = describeCompression(options_);
  for (const ParameterId id : ids)
    layouts += compose("{0} on device {1}\n", layoutOf(id), parameters[id].device);
  requireSameOnAllRanks(channel, layouts);
}

Route Reducer::routeOf(ParameterId id, llvm::ArrayRef<uint8_t> facts) const {
  return chooseRoute(facts[id], progress_.wasLaunched(id) || gradients_[id].table);
}

void Reducer::findUnseenWrites(const Channel& channel, Report& merged) const {
  ParameterIds ids;
  std::vector<at::Tensor> values;
  for (ParameterId id = 0; id < gradients_.size(); ++id) {
    if ((merged.gradients[id] & (kDense | kTrainable | kChanged)) == (kDense | kTrainable)) {
      ids.push_back(id);
      values.push_back(gradients_[id].unchangedValue());
    }
  }
  for (const size_t index : findDiffering(channel, values, model_.device())) {
    // A bucket that waited for no contribution may have gone before the write.
    const ParameterId id = ids[index];
    const bool mayBeLate = progress_.wasLaunched(id) && progress_.plannedContributions(id) == 0;
    merged.gradients[id] |= kChanged | (mayBeLate ? kLate : 0);
  }
}

bool Reducer::finish(const Channel& channel, const Report& merged) {
  const llvm::ArrayRef<uint8_t> facts = merged.gradients;
  ParameterIds toRepair;
  llvm::SmallVector<Gradient*> toGather;
  bool repaired = false;
  for (ParameterId id = 0; id < facts.size(); ++id) {
    const Route route = routeOf(id, facts);
    if (route == Route::Repair)
      toRepair.push_back(id);
    else if (route == Route::Gather)
      toGather.push_back(&gradients_[id]);
    else
      continue;
    repaired |= (facts[id] & kLate) || !progress_.isPlanned(id);
  }

  Remainders remainders;
  for (size_t bucket = 0; bucket < progress_.launched(); ++bucket)
    publish(channel, buckets_[bucket], facts, remainders);
  // Ranks may differ in parameters that need no repair, as when one has cast a frozen layer.
  if (!toRepair.empty() && !merged.layouts.isUnanimous())
    requireSameLayouts(channel, toRepair);
  repair(channel, toRepair, remainders);
  for (const ParameterId id : splitTables_) {
    if (!progress_.wasLaunched(id) && routeOf(id, facts) == Route::Bucket)
      averageRowsAlone(channel, id);
  }
  bytesSent_ += averageSparse(channel, toGather);
  return repaired;
}

void Reducer::publish(const Channel& channel, BucketSlab& bucket, llvm::ArrayRef<uint8_t> facts,
                      Remainders& remainders) {
  bucket.slab.wait(channel);
  llvm::SmallVector<size_t> arrived;
  for (size_t i = 0; i < bucket.parameters.size(); ++i) {
    const ParameterId id = bucket.parameters[i];
    const Route route = routeOf(id, facts);
    if (route == Route::Bucket) {
      if (auto& table = gradients_[id].table)
        sendRows(channel, id, *table, bucket.slab.mean(i));
      arrived.push_back(i);
    } else if (route == Route::Untouched) {
      gradients_[id].moveBack();
    } else if (bucket.slab.holdsOnlyCopy(i)) {
      remainders[id] = bucket.slab.mean(i);
    }
  }
  bucket.slab.publish(arrived);
}

// A repair averages whatever `.grad` holds. That is the whole local gradient, unless the bucket
// took its first part away. One slab lives at a time.
void Reducer::repair(const Channel& channel, llvm::ArrayRef<ParameterId> ids,
                     const Remainders& remainders) {
  if (ids.empty())
    return;
  Schedule schedule{.parameters = model_.describe()};
  for (const ParameterId id : ids) {
    clearTable(id); // Or the repair would carry parts that `.grad` never got.
    schedule.completions.push_back({.parameter = id});
  }
  if (options_.deferredCommHook) {
    bytesSent_ += hooked_.average(channel, options_, std::move(schedule), gradients_);
    return;
  }

  formBuckets({options_.bucketCapBytes}, schedule);
  for (const Bucket& bucket : schedule.buckets) {
    Slab slab = layOut(bucket, /*asViews=*/false).slab;
    slab.launch(channel);
    bytesSent_ += slab.wireBytes();
    slab.wait(channel);
    for (size_t i = 0; i < bucket.parameters.size(); ++i) {
      if (const at::Tensor remainder = remainders.lookup(bucket.parameters[i]); remainder.defined())
        slab.mean(i).add_(remainder);
    }
    slab.publish(llvm::to_vector(llvm::seq<size_t>(0, bucket.parameters.size())));
  }
}

// Rows that no rank sends are zero on all of them, so the mean can take the gradient's own place.
void Reducer::averageRowsAlone(const Channel& channel, ParameterId id) {
  Gradient& gradient = gradients_[id];
  const at::Tensor& parameter = gradient.parameter();
  const auto options = at::dtype(gradientType(parameter)).device(parameter.device());
  const at::Tensor& local = gradient.value();
  const bool inPlace =
      gradient.isDense() && local.storage().use_count() == 1 && local.dtype() == options.dtype();
  const at::Tensor mean =
      inPlace ? local
              : at::empty_strided(parameter.sizes(), gradientStrides(parameter), options).zero_();
  SplitTable nothingSent;
  sendRows(channel, id, nothingSent, mean);
  if (!inPlace)
    gradient.publish(mean, /*mayBorrow=*/true);
}

void Reducer::sendRows(const Channel& channel, ParameterId id, SplitTable& table,
                       const at::Tensor& mean) {
  const int64_t rows =
      table.sendChangedRows(channel, gradients_[id].denseValue(), mean, options_.bucketCapBytes);
  const int64_t maskBytes = mean.size(0);
  bytesSent_ += maskBytes + (rows * mean.size(1) * mean.element_size());
  if (2 * rows > mean.size(0))
    crowdedTables_.push_back(id);
}

void Reducer::settle(llvm::ArrayRef<uint8_t> facts) {
  for (ParameterId id = 0; id < facts.size(); ++id) {
    gradients_[id].settle();
    gradients_[id].pinned = (facts[id] & kPinned) != 0;
  }
}

std::string Reducer::layoutOf(ParameterId id) const {
  const at::Tensor& parameter = model_.tensor(id);
  // The stride of a one-element dimension places nothing.
  at::DimVector strides = parameter.layout() == at::kStrided ? gradientStrides(parameter)
                                                             : at::DimVector(parameter.dim());
  for (int64_t dim = 0; dim < parameter.dim(); ++dim)
    strides[dim] = parameter.size(dim) == 1 ? 1 : strides[dim];
  return c10::str("parameter '", model_.name(id), "' (", gradientType(parameter), ", shape ",
                  parameter.sizes(), ", strides ", at::IntArrayRef(strides), ")");
}

} // namespace gradplan
