#include "runtime/torch/plan_keeper.h"

#include "planner/schedule/schedule_text.h"
#include "runtime/torch/agreement.h"
#include "runtime/torch/link_probe.h"

namespace gradplan {

PlanKeeper::PlanKeeper(const Model& model, Reducer& reducer, const Options& options)
    : model_(model), reducer_(reducer), options_(options), replanner_(model.size()) {
  TORCH_CHECK_VALUE(options.bucketCapBytes.value_or(1) > 0,
                    "gradplan: the bucket cap must be positive");
  if (options.plan)
    load(*options.plan);
}

void PlanKeeper::load(llvm::StringRef text) {
  auto schedule = parseSchedule(text);
  if (!schedule)
    throw MismatchError("cannot read the plan: " + llvm::toString(schedule.takeError()));
  if (const auto difference =
          firstDifference(schedule->parameters, "the plan", model_.describe(), "the model"))
    throw MismatchError("the plan is for another model: " + *difference);

  const std::optional<int64_t> cap = options_.bucketCapBytes;
  if (cap && llvm::any_of(schedule->buckets, [&](const Bucket& bucket) {
        return schedule->pieceBytes(bucket) > *cap;
      })) {
    *schedule = mergeRanks(*schedule); // An edited file may list its completions in any order.
    formBuckets({cap}, *schedule);
  }
  follow(std::move(*schedule));
}

void PlanKeeper::follow(Schedule schedule) {
  reducer_.follow(schedule);
  schedule_ = std::move(schedule);
}

void PlanKeeper::afterRound(const Channel& channel, uint8_t wrapperFacts,
                            llvm::ArrayRef<uint8_t> facts,
                            llvm::function_ref<std::optional<Graph>()> buildTrace) {
  const bool leftPlan = replanner_.observe(facts, !reducer_.crowdedTables().empty());
  if (wrapperFacts & kReshaped) {
    reducer_.follow({.parameters = model_.describe()});
    schedule_.reset();
    link_.reset();
  } else if ((wrapperFacts & kTraced) && (leftPlan || !schedule_)) {
    const Link measured = link(channel, facts);
    trace_ = buildTrace();
    if (trace_)
      trace_->link = measured;
    plan(channel);
  }
}

Link PlanKeeper::link(const Channel& channel, llvm::ArrayRef<uint8_t> facts) {
  if (link_)
    return *link_;
  const std::vector<Parameter> parameters = model_.describe();
  int64_t bytes = 0;
  for (ParameterId id = 0; id < facts.size(); ++id)
    bytes += facts[id] & kDense ? parameters[id].bytes() : 0;
  return link_.emplace(
      measureLink(channel, model_.tensor(0).device(), bytes, options_.bucketCapBytes));
}

void PlanKeeper::plan(const Channel& channel) {
  llvm::append_range(wholeTables_, reducer_.crowdedTables());
  auto schedule =
      planTogether(channel, trace_, schedule_ ? replanner_.stillNeeded(*schedule_) : std::nullopt,
                   {.bucketCapBytes = options_.bucketCapBytes, .wholeTables = wholeTables_});
  replanner_.notePlanned(/*isFirst=*/!schedule_);
  if (!schedule) {
    // A schedule decides only speed, so training goes on without a new one.
    TORCH_WARN("gradplan: planning failed, which will cost speed: ",
               llvm::toString(schedule.takeError()));
    if (!schedule_)
      follow({.parameters = model_.describe()});
    return;
  }

  std::string layouts;
  for (const Completion& completion : schedule->completions)
    layouts += reducer_.layoutOf(completion.parameter) + '\n';
  requireSameOnAllRanks(channel, layouts);
  follow(std::move(*schedule));
  plansMade_ += 1;
}

} // namespace gradplan
