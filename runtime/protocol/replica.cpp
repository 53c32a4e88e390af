#include "runtime/protocol/replica.h"

#include "planner/ir/error.h"
#include "runtime/protocol/agreement.h"

namespace gradplan {

Replica::Replica(Weights& weights, Gradients& gradients, const Host& host,
                 const PlanSettings& settings)
    : reducer(weights, gradients, settings.bucketCapBytes), plans(weights, reducer, host, settings),
      weights_(weights), host_(host), isStrict_(settings.strict), idle_(weights.size()),
      drift_(weights) {}

void Replica::setJoinPolicy(std::optional<JoinPolicy> policy) {
  joinPolicy_ = std::move(policy);
  reducer.gradients().restore();
}

void Replica::noteNewParameters(const ParameterIds& ids) {
  for (const ParameterId id : ids)
    idle_.forget(id);
  plans.startOver();
}

std::optional<std::string> Replica::complainOfLateParameters(const Transport& transport) const {
  const std::optional<std::string> own = late->takeComplaint();
  if (!isStrict_) {
    if (own)
      host_.warn(*own);
    return std::nullopt;
  }
  for (RankText& each : distinctTexts(transport, own.value_or(""), own ? "some" : "none", 1, 2)) {
    if (!each.text.empty())
      return std::move(each.text);
  }
  return std::nullopt;
}

bool Replica::noteOptimizerStep(int64_t optimizer) {
  return participant.syncFlag && drift_.noteStep(optimizer);
}

std::optional<std::string> Replica::complainOfStep(const ParameterIds& stepped) {
  for (const ParameterId id : stepped) {
    const GradientState gradient = reducer.gradients().inspect(id);
    if (gradient.layout == GradientState::Layout::Missing || !gradient.hasChanged)
      continue;
    std::string complaint = drift_.reportUnaveragedStep(id);
    if (isStrict_)
      throw std::runtime_error(complaint);
    return complaint;
  }
  return std::nullopt;
}

void Replica::beginShadow() {
  participant.pass.role = Role::Shadow;
  reducer.progress().beginRound();
  if (joinPolicy_)
    reducer.gradients().setAside();
}

void Replica::endPass() {
  if (participant.role() == Role::Local ||
      (!participant.syncFlag && !participant.pass.reached.empty()))
    drift_.forgetSteps();
  const bool wasRound = participant.syncs();
  participant.endPass();
  reducer.gradients().endPass();
  if (audit)
    audit->endPass();
  if (wasRound)
    memory.endRound();
}

void Replica::launch(size_t bucket, Moment moment) {
  const bool isBlank = moment == Moment::AfterThrow;
  Audit* watching = isBlank ? nullptr : openAudit();
  if (watching)
    watching->beforeLaunch(reducer.progress().membersOf(bucket));
  reducer.gradients().launch(bucket, isBlank);
  if (watching)
    watching->afterLaunch(reducer.progress().membersOf(bucket));
  counts_.bucketsLaunched += 1;
  counts_.bucketsOverlapped += moment == Moment::InBackward ? 1 : 0;
}

Report Replica::report() {
  const Participant::Pass& pass = participant.pass;
  const bool syncs = participant.syncs();
  const bool isTraced = syncs && pass.record && pass.record->isTraced();
  Report report = reducer.report();
  report.wrapper |= (syncs ? kSyncs : 0) | (isTraced ? kTraced : 0) |
                    (plans.wouldMisfit() ? kReshaped : 0) |
                    (host_.isDeterministic() ? kDeterministic : 0);
  if (pass.record && syncs && memory.wantsReview(plans.bucketBytes()))
    report.wrapper |= kReviewsMemory;
  for (const ParameterId id : pass.reached)
    report.contributions += digest(id);
  for (ParameterId id = 0; id < weights_.size(); ++id) {
    uint8_t& facts = report.gradients[id];
    // A kernel may have written to it. Ranks that are out of inputs have nothing to compare with.
    facts |= joinPolicy_ && reducer.progress().contributions(id) > 0 ? kChanged : 0;
    facts |= joinPolicy_ || !late || !late->isDeleted(id) ? kKept : 0;
    facts |= pass.sawOtherCallback ? kNeedsCopy : 0;
    facts &= pass.role == Role::Shadow ? ~kOffPlan : ~0;
  }
  drift_.vote(report);
  return report;
}

void Replica::examine(Report& merged) {
  reducer.findUnseenWrites(merged);
  if (Audit* open = openAudit()) {
    participant.pass.isAudited = true;
    open->beforeAveraging(merged, counts_.rounds + 1, reducer.gradients().hasCommHook());
  }
}

void Replica::reduce(const Transport& transport, const Report& merged) {
  if (merged.wrapper & kReviewsMemory)
    reducer.useSmallBuffers();
  const bool repaired = reducer.finish(transport, merged);
  drift_.forgetSteps();
  counts_.rounds += 1;
  counts_.repairs += repaired && plans.schedule() ? 1 : 0;
}

std::optional<std::string> Replica::conclude(const Transport& transport, const Report& merged,
                                             bool allHaveInputs) {
  reducer.settle(merged);
  if (merged.wrapper & kReviewsMemory) {
    std::vector<Parameter> parameters = weights_.describe();
    std::vector<Parameter> trained;
    for (const ParameterId id : merged.trainable())
      trained.push_back(std::move(parameters[id]));
    plans.setBucketRoom(memory.review(transport, trained));
  }
  const PassRecord* record = participant.pass.record;
  plans.afterRound(transport, merged, record ? record->times() : TimedStep(), [&] {
    return record && record->isTraced() ? std::optional(record->trace()) : std::nullopt;
  });
  if (const auto& schedule = plans.schedule()) {
    for (const std::string& warning : idle_.observe(merged.gradients, schedule->findings))
      host_.warn(warning);
  }

  if (audit && participant.pass.isAudited) {
    audit->afterAveraging(transport, merged, counts_.rounds, reducer.gradients().hasCommHook());
    if (audit->hasFailed())
      return audit->verdict();
  }
  if (!allHaveInputs || transport.size() == 1) {
    drift_.skipRound();
    return std::nullopt;
  }
  std::optional<std::string> complaint = drift_.afterRound(merged, counts_.rounds);
  if (!complaint || isStrict_)
    return complaint;
  host_.warn(*complaint);
  return std::nullopt;
}

void Replica::releaseDeleted(const Report& merged) {
  ParameterIds ids;
  for (ParameterId id = 0; id < merged.gradients.size(); ++id) {
    if (!(merged.gradients[id] & kKept))
      ids.push_back(id);
  }
  if (ids.empty())
    return;
  late->release(ids);
  plans.followAfresh();
}

// What a callback itself wrote, such as a clipped mean, stays as under DDP.
void Replica::beginFollowUp() {
  reducer.progress().beginRound();
  for (ParameterId id = 0; id < weights_.size(); ++id) {
    if (!reducer.gradients().inspect(id).hasContribution)
      reducer.gradients().settle(id, std::nullopt);
  }
}

void Replica::followUp(const Transport& transport, const Report& merged) {
  reducer.finish(transport, merged);
  for (ParameterId id = 0; id < weights_.size(); ++id)
    reducer.gradients().settle(id, std::nullopt);
}

std::optional<std::string> Replica::violation(llvm::ArrayRef<uint8_t> facts) const {
  if (!isStrict_ || !plans.schedule())
    return std::nullopt;
  const auto* offPlan = llvm::find_if(facts, [](uint8_t fact) { return fact & kOffPlan; });
  if (offPlan == facts.end())
    return std::nullopt;
  const auto id = static_cast<ParameterId>(offPlan - facts.begin());
  return compose("'{0}' {1} (contributions: {2} planned, {3} on this rank)", weights_.name(id),
                 *offPlan & kLate ? "changed after its bucket had gone" : "did not go as planned",
                 reducer.progress().plannedContributions(id), reducer.progress().contributions(id));
}

} // namespace gradplan
