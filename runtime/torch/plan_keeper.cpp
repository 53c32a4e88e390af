#include "runtime/torch/plan_keeper.h"

#include "passes/pipeline.h"
#include "planner/schedule/links.h"
#include "planner/schedule/schedule_text.h"
#include "runtime/torch/agreement.h"
#include "runtime/torch/link_probe.h"

namespace gradplan {
namespace {

/// Their median leaves out any that is still slow.
constexpr size_t kTimedSteps = 5;

uint64_t layoutDigest(const Model& model) {
  uint64_t all = 0;
  for (ParameterId id = 0; id < model.size(); ++id) {
    const at::Tensor& tensor = model.tensor(id);
    all = digest(all + static_cast<uint64_t>(tensor.scalar_type()));
    all = digest(all + std::hash<c10::Device>()(tensor.device()) + tensor.numel());
    all = digest(all + (tensor.layout() == at::kStrided && tensor.is_contiguous() ? 1 : 0));
  }
  return all;
}

/// A schedule decides only speed, so training goes on without a new one.
void warnOfFailure(llvm::Error error) {
  TORCH_WARN("gradplan: planning failed, which will cost speed: ",
             llvm::toString(std::move(error)));
}

} // namespace

PlanKeeper::PlanKeeper(const Model& model, Reducer& reducer, const Options& options)
    : model_(model), reducer_(reducer), options_(options), replanner_(model.size()),
      timedCompletions_(model.size()) {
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
  replaceGeneralPlan(std::move(*schedule));
}

void PlanKeeper::replaceGeneralPlan(std::optional<Schedule> schedule) {
  schedule_ = std::move(schedule);
  timedSteps_.reset();
  plannedLayout_ = layoutDigest(model_);
  followAfresh();
}

bool PlanKeeper::wouldMisfit() const {
  return expected_ && layoutDigest(model_) != plannedLayout_;
}

void PlanKeeper::followAfresh() {
  reducer_.follow(schedule_.value_or(Schedule{.parameters = model_.describe()}));
  phasePlans_.clear();
  followed_.reset();
}

bool PlanKeeper::wantsTrace() const {
  return !schedule_ || (!options_.strict && (replanner_.isStale() || expected_ != followed_));
}

void PlanKeeper::afterRound(const Channel& channel, const Report& merged, TimedStep step,
                            BuildTrace buildTrace) {
  const llvm::ArrayRef<uint8_t> facts = merged.gradients;
  const Phase phase = phaseOf(facts, merged.contributions);
  const bool isTraced = (merged.wrapper & kTraced) != 0;
  cycle_.observe(phase);

  // A plan that we made by the clock must go too.
  const bool dropsClock = (merged.wrapper & kDeterministic) && std::exchange(usesClock_, false);
  if ((merged.wrapper & kReshaped) || (dropsClock && plansMade_ > 0)) {
    replaceGeneralPlan(std::nullopt);
    link_.reset();
  } else if (isTraced && schedule_ && expected_ == phase && !followed_) {
    std::optional<Graph> trace = buildTrace();
    phasePlans_[phase] = plan(channel, facts, trace, std::nullopt);
  } else {
    const bool isDue = replanner_.isStale();
    const bool leftPlan = replanner_.observe(facts, !reducer_.crowdedTables().empty());
    if (isTraced && (!schedule_ || (isDue && leftPlan))) {
      trace_ = buildTrace();
      auto kept = schedule_ ? replanner_.stillNeeded(*schedule_) : std::nullopt;
      replanner_.notePlanned(/*isFirst=*/!schedule_);
      replaceGeneralPlan(plan(channel, facts, trace_, std::move(kept)));
      startTiming();
    } else if (!isTraced && (!leftPlan || (schedule_ && schedule_->varies))) {
      refine(channel, std::move(step));
    }
  }
  prepareNextRound();
}

void PlanKeeper::startTiming() {
  if (!schedule_ || options_.strict || !usesClock_)
    return;
  timedSteps_.emplace();
  timedCompletions_.reset();
  // A device cannot compare its times with another's.
  for (const ParameterId id : completionsToTime(*schedule_))
    timedCompletions_[id] = model_.tensor(id).device() == model_.device();
}

void PlanKeeper::refine(const Channel& channel, TimedStep step) {
  if (!timedSteps_ || !schedule_ || !wantsTimes())
    return;
  timedSteps_->push_back(std::move(step));
  if (timedSteps_->size() < kTimedSteps)
    return;
  const StepTimes times = agreeOnTimes(channel, *timedSteps_, completionsToTime(*schedule_));
  timedSteps_.reset();
  if (times.backward == 0)
    return;
  auto refined = Pipeline::standard().decide(retime(*schedule_, times), planOptions());
  if (refined)
    replaceGeneralPlan(std::move(*refined));
  else
    warnOfFailure(refined.takeError());
}

PlanOptions PlanKeeper::planOptions() const {
  return {.bucketCapBytes = options_.bucketCapBytes, .wholeTables = wholeTables_};
}

void PlanKeeper::prepareNextRound() {
  expected_ = options_.strict ? std::nullopt : cycle_.expected();
  const auto own = expected_ ? phasePlans_.find(*expected_) : phasePlans_.end();
  const std::optional<Phase> next = own == phasePlans_.end() ? std::nullopt : expected_;
  if (!schedule_ || std::exchange(followed_, next) == next)
    return;
  reducer_.follow(next ? own->second : *schedule_);
  if (phasePlans_.size() > PhaseCycle::kLongestPeriod && !next)
    phasePlans_.clear(); // Some are of cycles that have ended.
}

Link PlanKeeper::link(const Channel& channel, llvm::ArrayRef<uint8_t> facts) {
  if (link_)
    return *link_;
  if (!usesClock_)
    return usualLink(channel.size(), /*onDevice=*/!model_.device().is_cpu());
  const std::vector<Parameter> parameters = model_.describe();
  int64_t bytes = 0;
  for (ParameterId id = 0; id < facts.size(); ++id)
    bytes += facts[id] & kDense ? parameters[id].bytes() : 0;
  return link_.emplace(measureLink(channel, model_.device(), bytes, options_.bucketCapBytes));
}

Schedule PlanKeeper::plan(const Channel& channel, llvm::ArrayRef<uint8_t> facts,
                          std::optional<Graph>& trace, std::optional<Schedule> kept) {
  const Link measured = link(channel, facts);
  if (trace)
    trace->link = measured;
  llvm::append_range(wholeTables_, reducer_.crowdedTables());
  auto schedule = planTogether(channel, trace, std::move(kept), planOptions(), usesClock_);
  if (!schedule) {
    warnOfFailure(schedule.takeError());
    return schedule_.value_or(Schedule{.parameters = model_.describe()});
  }

  std::string layouts;
  for (const Completion& completion : schedule->completions)
    layouts += reducer_.layoutOf(completion.parameter) + '\n';
  requireSameOnAllRanks(channel, layouts);
  plansMade_ += 1;
  return std::move(*schedule);
}

} // namespace gradplan
