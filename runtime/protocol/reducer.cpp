#include "runtime/protocol/reducer.h"

#include "passes/model_state.h"
#include "passes/passes.h"
#include "planner/ir/error.h"
#include "runtime/protocol/agreement.h"

#include <llvm/Support/xxhash.h>

namespace gradplan {

void Reducer::follow(const Program& program) {
  progress_.follow(program);
  gradients_.follow(program);
}

std::string Reducer::nameBucket(size_t bucket) const {
  const ParameterIds& ids = progress_.membersOf(bucket);
  return compose("bucket {0} ('{1}'{2})", bucket, weights_.name(ids.front()),
                 ids.size() > 1 ? compose(" and {0} more", ids.size() - 1) : "");
}

std::optional<std::string> Reducer::nameStuckBucket() const {
  for (size_t bucket = 0; bucket < progress_.launched(); ++bucket) {
    if (gradients_.isStuck(bucket))
      return nameBucket(bucket);
  }
  return std::nullopt;
}

Report Reducer::report() const {
  const bool misfit = gradients_.hadMisfit(progress_.launched());
  Report report{.wrapper = misfit ? uint8_t{kReshaped} : uint8_t{0}};
  report.layouts = Vote(weights_.hashLayouts() ^ llvm::xxHash64(gradients_.describeCompression()));
  report.gradients.reserve(weights_.size());
  for (ParameterId id = 0; id < weights_.size(); ++id)
    report.gradients.push_back(factsOf(id, misfit));
  return report;
}

uint8_t Reducer::factsOf(ParameterId id, bool misfit) const {
  using enum GradientState::Layout;
  const GradientState gradient = gradients_.inspect(id);
  // Nothing is late for a split table: its changed rows follow in any case.
  const bool late = progress_.isSplit(id)
                        ? misfit
                        : progress_.wasLaunched(id) &&
                              (progress_.isLate(id) || misfit || gradient.hasChangedSinceLaunch);
  // Missing its bucket because it newly needs a copy is no fault of the plan.
  const bool overdue = late && (!gradient.needsCopy || gradient.isCopied || progress_.isLate(id));
  const bool unplanned =
      !progress_.isPlanned(id) && gradient.hasChanged && gradient.layout != Missing;
  const bool miscounted = progress_.contributions(id) != progress_.plannedContributions(id);
  return (gradient.layout == Dense ? kDense : 0) | (gradient.layout == Sparse ? kSparse : 0) |
         (gradient.hasChanged ? kChanged : 0) |
         (late || gradient.mayBeWrittenSinceLaunch ? kLate : 0) |
         (overdue || unplanned || miscounted ? kOffPlan : 0) |
         (gradient.isTrainable ? kTrainable : 0) | (gradient.needsCopy ? kNeedsCopy : 0);
}

void Reducer::findUnseenWrites(Report& merged) const {
  ParameterIds unchanged;
  for (ParameterId id = 0; id < weights_.size(); ++id) {
    if ((merged.gradients[id] & (kDense | kTrainable | kChanged)) == (kDense | kTrainable))
      unchanged.push_back(id);
  }
  if (unchanged.empty())
    return;
  for (const ParameterId id : gradients_.findDiffering(unchanged)) {
    // A bucket that waited for no contribution may have gone before the write.
    const bool mayBeLate = progress_.wasLaunched(id) && progress_.plannedContributions(id) == 0;
    merged.gradients[id] |= kChanged | (mayBeLate ? kLate : 0);
  }
}

bool Reducer::finish(const Transport& transport, const Report& merged) {
  std::vector<Route> routes;
  routes.reserve(weights_.size());
  ParameterIds toRepair;
  ParameterIds tablesWithoutBucket;
  ParameterIds toGather;
  bool repaired = false;
  for (ParameterId id = 0; id < weights_.size(); ++id) {
    const uint8_t facts = merged.gradients[id];
    const Route route = chooseRoute(facts, progress_.wasLaunched(id) || progress_.isSplit(id));
    routes.push_back(route);
    if (route == Route::Bucket && !progress_.wasLaunched(id))
      tablesWithoutBucket.push_back(id);
    if (route != Route::Repair && route != Route::Gather)
      continue;
    (route == Route::Repair ? toRepair : toGather).push_back(id);
    repaired |= (facts & kLate) || !progress_.isPlanned(id);
  }

  for (size_t bucket = 0; bucket < progress_.launched(); ++bucket)
    gradients_.finishBucket(bucket, routes);
  if (!toRepair.empty())
    repair(transport, toRepair, merged);
  for (const ParameterId table : tablesWithoutBucket)
    gradients_.averageRows(table);
  if (!toGather.empty())
    gradients_.averageSparse(toGather);
  return repaired;
}

void Reducer::repair(const Transport& transport, const ParameterIds& ids, const Report& merged) {
  // Ranks may differ in parameters that need no repair, as when one has cast a frozen layer.
  const std::vector<Parameter> parameters = weights_.describe();
  if (!merged.layouts.isUnanimous()) {
    std::string text = gradients_.describeCompression();
    for (const ParameterId id : ids)
      text += compose("{0} on device {1}\n", weights_.describeLayout(id), parameters[id].device);
    requireSameOnAllRanks(transport, text);
  }
  if (gradients_.hasCommHook()) {
    gradients_.runCommHook(ids);
    return;
  }
  if (!usesSmallBuffers_) {
    for (const Bucket& bucket : bucketsOfReady(parameters, ids, capBytes_))
      gradients_.repair(bucket.parameters(), /*frugal=*/false);
    return;
  }
  // Only the sizes of those that are being averaged are known to be the same on all ranks.
  int64_t bytes = 0;
  for (ParameterId id = 0; id < parameters.size(); ++id) {
    if (merged.layouts.isUnanimous() ? merged.gradients[id] & kDense : llvm::is_contained(ids, id))
      bytes += parameters[id].bytes();
  }
  gradients_.repair(packWithin(parameters, ids, smallBufferBytes(bytes)), /*frugal=*/true);
}

void Reducer::settle(const Report& merged) {
  for (ParameterId id = 0; id < weights_.size(); ++id)
    gradients_.settle(id, (merged.gradients[id] & kNeedsCopy) != 0);
}

} // namespace gradplan
