#include "runtime/torch/reducer.h"

#include "planner/ir/error.h"
#include "runtime/torch/agreement.h"
#include "runtime/torch/sparse.h"

namespace gradplan {

Reducer::Reducer(const Model& model, PlanOptions options)
    : model_(model), options_(std::move(options)), progress_(model.size()) {
  gradients_.reserve(model.size());
  for (ParameterId id = 0; id < model.size(); ++id)
    gradients_.emplace_back(model.tensor(id));
}

void Reducer::follow(const Schedule& schedule) {
  progress_.follow(schedule);
  buckets_.clear(); // First, so that the old and the new never take memory at once.
  buckets_ = layOut(schedule.buckets, /*lends=*/true);
  for (const ParameterId id : std::exchange(splitTables_, {}))
    gradients_[id].table.reset();
  tableLayouts_.clear();
  for (const Table& table : schedule.tables) {
    if (!table.split)
      continue;
    gradients_[table.parameter].table.emplace();
    splitTables_.push_back(table.parameter);
    tableLayouts_.push_back(layoutOf(table.parameter));
  }
}

void Reducer::endPass() {
  crowdedTables_.clear();
  for (const ParameterId id : splitTables_)
    gradients_[id].table.emplace();
}

std::vector<Reducer::BucketSlab> Reducer::layOut(llvm::ArrayRef<Bucket> buckets, bool lends) {
  std::vector<BucketSlab> slabs;
  for (const Bucket& bucket : buckets) {
    llvm::SmallVector<Gradient*> members;
    for (const ParameterId id : bucket.parameters)
      members.push_back(&gradients_[id]);
    slabs.push_back({bucket.parameters, Slab(members, bucket.pieces, lends)});
  }
  return slabs;
}

void Reducer::launch(const Channel& channel, size_t bucket) {
  buckets_[bucket].slab.launch(channel);
  bytesSent_ += buckets_[bucket].slab.bytes();
}

void Reducer::report(llvm::MutableArrayRef<uint8_t> facts) const {
  const bool misfit = hadMisfit();
  for (ParameterId id = 0; id < gradients_.size(); ++id) {
    const Gradient& gradient = gradients_[id];
    const bool changed = gradient.hasChanged();
    // Nothing is late for a split table: its changed rows follow in any case.
    const bool late =
        gradient.table ? misfit
                       : progress_.wasLaunched(id) &&
                             (progress_.isLate(id) || misfit || gradient.hasChangedSincePacked());
    const bool unplanned = !progress_.isPlanned(id) && changed && gradient.value().defined();
    const bool miscounted = progress_.contributions(id) != progress_.plannedContributions(id);
    facts[id] = (gradient.isDense() ? kDense : 0) | (gradient.isSparse() ? kSparse : 0) |
                (changed ? kChanged : 0) | (late ? kLate : 0) |
                (late || unplanned || miscounted ? kOffPlan : 0) |
                (gradient.parameter().requires_grad() ? kTrainable : 0);
  }
}

bool Reducer::hadMisfit() const {
  for (size_t i = 0; i < splitTables_.size(); ++i) {
    if (layoutOf(splitTables_[i]) != tableLayouts_[i])
      return true;
  }
  return std::any_of(buckets_.data(), buckets_.data() + progress_.launched(),
                     [](const BucketSlab& bucket) { return bucket.slab.hadMisfit(); });
}

Route Reducer::routeOf(ParameterId id, llvm::ArrayRef<uint8_t> facts) const {
  return chooseRoute(facts[id], progress_.wasLaunched(id) || gradients_[id].table);
}

bool Reducer::finish(const Channel& channel, llvm::ArrayRef<uint8_t> facts) {
  ParameterIds toRepair;
  ParameterIds toGather;
  bool repaired = false;
  for (ParameterId id = 0; id < facts.size(); ++id) {
    const Route route = routeOf(id, facts);
    if (route == Route::Repair || route == Route::Gather) {
      (route == Route::Repair ? toRepair : toGather).push_back(id);
      repaired |= (facts[id] & kLate) || !progress_.isPlanned(id);
    }
  }

  std::vector<BucketSlab> repairs = launchRepair(channel, toRepair);
  for (size_t bucket = 0; bucket < progress_.launched(); ++bucket)
    publish(channel, buckets_[bucket], facts);
  for (BucketSlab& repair : repairs) {
    repair.slab.wait();
    for (size_t i = 0; i < repair.parameters.size(); ++i)
      repair.slab.publish(i);
  }
  for (const ParameterId id : splitTables_) {
    if (!progress_.wasLaunched(id) && routeOf(id, facts) == Route::Bucket)
      averageRowsAlone(channel, id);
  }
  for (const ParameterId id : toGather)
    bytesSent_ += averageSparse(channel, gradients_[id]);
  return repaired;
}

// `.grad` still holds the whole local gradient, so a repair is a fresh average that replaces
// whatever the bucket carried.
std::vector<Reducer::BucketSlab> Reducer::launchRepair(const Channel& channel,
                                                       llvm::ArrayRef<ParameterId> ids) {
  if (ids.empty())
    return {};
  Schedule schedule{.parameters = model_.describe()};
  std::string layouts;
  for (const ParameterId id : ids) {
    if (gradients_[id].table)
      gradients_[id].table.emplace(); // Or the repair would carry parts that `.grad` never got.
    schedule.completions.push_back({.parameter = id});
    layouts += compose("{0} on device {1}\n", layoutOf(id), schedule.parameters[id].device);
  }
  requireSameOnAllRanks(channel, layouts);
  formBuckets(options_, schedule);

  std::vector<BucketSlab> repairs = layOut(schedule.buckets, /*lends=*/false);
  for (BucketSlab& repair : repairs) {
    repair.slab.launch(channel);
    bytesSent_ += repair.slab.bytes();
  }
  return repairs;
}

void Reducer::publish(const Channel& channel, BucketSlab& bucket, llvm::ArrayRef<uint8_t> facts) {
  bucket.slab.wait();
  for (size_t i = 0; i < bucket.parameters.size(); ++i) {
    if (routeOf(bucket.parameters[i], facts) != Route::Bucket)
      continue;
    if (const auto& table = gradients_[bucket.parameters[i]].table)
      sendRows(channel, bucket.parameters[i], *table, bucket.slab.mean(i));
    bucket.slab.publish(i);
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
  sendRows(channel, id, SplitTable(), mean);
  if (!inPlace)
    gradient.publish(mean, /*mayBorrow=*/true);
}

void Reducer::sendRows(const Channel& channel, ParameterId id, const SplitTable& table,
                       const at::Tensor& mean) {
  const int64_t rows =
      table.sendChangedRows(channel, gradients_[id].denseValue(), mean, options_.bucketCapBytes);
  const int64_t maskBytes = mean.size(0);
  bytesSent_ += maskBytes + (rows * mean.size(1) * mean.element_size());
  if (2 * rows > mean.size(0))
    crowdedTables_.push_back(id);
}

void Reducer::settle() {
  for (Gradient& gradient : gradients_)
    gradient.settle();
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
