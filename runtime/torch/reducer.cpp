#include "runtime/torch/reducer.h"

#include "planner/ir/error.h"
#include "runtime/protocol/status.h"
#include "runtime/torch/agreement.h"
#include "runtime/torch/sparse.h"

namespace gradplan {

Reducer::Reducer(const Model& model, PlanOptions options)
    : model_(model), options_(options), progress_(model.size()) {
  gradients_.reserve(model.size());
  for (ParameterId id = 0; id < model.size(); ++id)
    gradients_.emplace_back(model.tensor(id));
}

void Reducer::follow(const Schedule& schedule) {
  progress_.follow(schedule);
  buckets_.clear(); // First, so that the old and the new never take memory at once.
  buckets_ = layOut(schedule.buckets, /*lends=*/true);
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
    const bool late = progress_.wasLaunched(id) &&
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
  return std::any_of(buckets_.data(), buckets_.data() + progress_.launched(),
                     [](const BucketSlab& bucket) { return bucket.slab.hadMisfit(); });
}

bool Reducer::finish(const Channel& channel, llvm::ArrayRef<uint8_t> facts) {
  const auto routeOf = [&](ParameterId id) {
    return chooseRoute(facts[id], progress_.wasLaunched(id));
  };
  ParameterIds toRepair;
  ParameterIds toGather;
  bool repaired = false;
  for (ParameterId id = 0; id < facts.size(); ++id) {
    const Route route = routeOf(id);
    if (route == Route::Repair || route == Route::Gather) {
      (route == Route::Repair ? toRepair : toGather).push_back(id);
      repaired |= (facts[id] & kLate) || !progress_.isPlanned(id);
    }
  }

  std::vector<BucketSlab> repairs = launchRepair(channel, toRepair);
  for (size_t bucket = 0; bucket < progress_.launched(); ++bucket)
    publish(buckets_[bucket], [&](ParameterId id) { return routeOf(id) == Route::Bucket; });
  for (BucketSlab& repair : repairs)
    publish(repair, [](ParameterId) { return true; });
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

void Reducer::publish(BucketSlab& bucket, llvm::function_ref<bool(ParameterId)> isWanted) {
  bucket.slab.wait();
  for (size_t i = 0; i < bucket.parameters.size(); ++i) {
    if (isWanted(bucket.parameters[i]))
      bucket.slab.publish(i);
  }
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
