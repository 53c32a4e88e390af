#include "runtime/protocol/session.h"

#include "planner/ir/error.h"

#include <llvm/ADT/ScopeExit.h>

namespace gradplan {

void Session::succeed(Session* previous, const std::shared_ptr<Replica>& newest) {
  std::vector<Member> candidates =
      previous ? std::exchange(previous->members_, {}) : std::vector<Member>();
  candidates.push_back({newest, newest->weights().size(), transport_->generation(), nullptr});
  // Ranks may have forgotten different ones, so they list them by age: 0 is the newest.
  const auto ageOf = [&](const Member& member) {
    return transport_->generation() - member.generation;
  };
  Words isMissing(transport_->maxOverRanks({ageOf(candidates.front())}).front() + 1, 1);
  for (const Member& member : candidates)
    isMissing[ageOf(member)] = member.replica.expired() ? 1 : 0;
  isMissing = transport_->maxOverRanks(std::move(isMissing));
  llvm::copy_if(candidates, std::back_inserter(members_),
                [&](const Member& member) { return isMissing[ageOf(member)] == 0; });
}

Session::Member* Session::memberOf(const Replica& replica) {
  const auto found = llvm::find_if(
      members_, [&](const Member& member) { return member.replica.lock().get() == &replica; });
  return found == members_.end() ? nullptr : &*found;
}

void Session::moveTo(Position position) {
  position_ = position;
  if (!attendsAll_)
    transport_->moveTo(position);
}

void Session::attendAll(bool on) {
  attendsAll_ = on;
  transport_->attendAll(on);
  moveTo(position_);
}

void Session::guarded(llvm::function_ref<void()> step) {
  // A trainer may catch these and live on, so no closed connection would tell the other ranks.
  const auto failAlone = [&](llvm::StringRef cause) {
    fail(compose(": {0}", cause));
    transport_->giveUp();
  };
  if (failure_.empty()) {
    try {
      step();
      return;
    } catch (const Interruption& interruption) {
      failAlone(interruption.what());
      interruption.rethrow_nested();
    } catch (const LostContact& error) {
      fail(describeLoss(error) + '\n' + suspicion_);
    } catch (const std::exception& error) {
      if (host_.isOutOfMemory(error)) {
        if (!round_)
          failAlone(host_.describe(error));
        throw; // Trainers catch it by its type.
      }
      fail(compose(": {0}", host_.describe(error)));
    }
  }
  throw std::runtime_error(compose(
      "gradplan: {0}\nThe ranks are out of step. Restart, or wrap the model again on all ranks.",
      failure_));
}

std::string Session::describeLoss(const LostContact& error) {
  std::optional<std::string> bucket;
  for (const Replica* replica : heldReplicas())
    bucket = bucket ? bucket : replica->reducer.nameStuckBucket();
  const std::optional<int> lost =
      transport_->size() == 2 ? 1 - transport_->rank() : transport_->findLostRank();
  return compose(", {0}: lost contact with {1}, which may have died, stopped, been cut off, or not "
                 "begun this round. The backend says: {2}{3}",
                 bucket.value_or("outside the buckets"), lost ? nameRanks(*lost) : "another rank",
                 llvm::StringRef(error.what()).split('\n').first, error.advice);
}

void Session::fail(llvm::StringRef cause) {
  failure_ = compose("round {0}{1}", rounds_, cause.rtrim());
  round_.reset();
}

llvm::SmallVector<Replica*> Session::heldReplicas() const {
  llvm::SmallVector<Replica*> replicas;
  for (const Member& member : members_) {
    if (member.held)
      replicas.push_back(member.held.get());
  }
  return replicas;
}

void Session::requireInStep() {
  guarded([&] {
    if (auto sent = std::exchange(abandoned_, std::nullopt))
      receive(*sent, /*threw=*/true);
  });
}

void Session::adoptLateParameters(Replica& replica) {
  // A rank that is out of inputs comes to any meeting, and then expects a round.
  const auto expectsUnevenInputs = [](const Member& member) {
    const std::shared_ptr<Replica> other = member.replica.lock();
    return other && other->joinPolicy();
  };
  if (!replica.late || llvm::any_of(members_, expectsUnevenInputs) ||
      !replica.late->isDueBeforeForward())
    return;
  requireInStep();
  guarded([&] {
    Member& member = *memberOf(replica);
    if (meetFor(Meeting::LateParameters) &&
        replica.late->adoptBeforeForward(*transport_, member.generation))
      member.parameters = replica.weights().size();
  });
}

llvm::SmallVector<const JoinPolicy*> Session::joinPolicies() const {
  llvm::SmallVector<const JoinPolicy*> policies;
  for (const Replica* replica : heldReplicas()) {
    if (const std::optional<JoinPolicy>& policy = replica->joinPolicy())
      policies.push_back(&*policy);
  }
  return policies;
}

void Session::hold() {
  for (Member& member : members_)
    member.held = member.replica.lock();
}

void Session::release() {
  for (Member& member : members_)
    member.held.reset();
  stage_ = Stage::Pending;
}

bool Session::hasRole(Role role) const {
  return llvm::any_of(members_, [&](const Member& member) {
    return member.held && member.held->participant.role() == role;
  });
}

void Session::begin() {
  if (!hasRole(Role::Synced))
    return;
  requireInStep();
  rounds_ += 1;
  guarded([&] { open(Presence::Wrapped); });
}

void Session::open(Presence presence) {
  if (onRound_)
    onRound_();
  moveTo(positionInRound(rounds_));
  join_ = JoinState::announce(joinPolicies(), presence);
  if (presence != Presence::Unwrapped || join_)
    failedUnwrapped_ = 0;
  std::vector<Presence> presences(join_ ? transport_->size() : 0);
  if (join_)
    presences[transport_->rank()] = presence;
  llvm::SmallVector<Opening::Wrapper> wrappers;
  for (const Member& member : members_) {
    const Participant* own = member.held ? &member.held->participant : nullptr;
    wrappers.push_back({!own, own && own->syncs(), own ? own->lastForward() : 0});
  }

  const Opening opening(wrappers, presences);
  OpenRound& round =
      round_.emplace(OpenRound{opening, transport_->merge(opening.words, Combine::Max)});
  // Only the order of wrappers can come in while backward runs. When it does decides what is late.
  if (join_ || members_.size() == 1 || host_.isDeterministic())
    awaitLaunchOrder(round);
  if (join_)
    join_->count(round.opening.presences());
  transport_->divideBy(join_ ? std::optional(join_->divisor()) : std::nullopt);
}

LaunchQueue& Session::awaitLaunchOrder(OpenRound& round) {
  if (round.launches)
    return *round.launches;
  round.opening.words = round.merge->receive();
  std::vector<Progress*> progress;
  for (const size_t index : round.opening.launchOrder())
    progress.push_back(&round.order.emplace_back(members_[index].held.get())->reducer.progress());
  for (size_t index = members_.size(); index-- > 0;) {
    if (round.opening.isDroppedEverywhere(index))
      members_.erase(members_.begin() + static_cast<ptrdiff_t>(index));
  }
  return round.launches.emplace(std::move(progress));
}

void Session::launch(void (LaunchQueue::*step)(LaunchQueue::Launch), Moment moment) {
  if (!round_)
    return;
  OpenRound& round = *round_;
  (awaitLaunchOrder(round).*
   step)([&](size_t wrapper, size_t bucket) { round.order[wrapper]->launch(bucket, moment); });
}

void Session::advance() {
  if (!round_)
    return;
  if (round_->launches ? round_->launches->canAdvance() : round_->merge->isDue())
    guarded([&] { launch(&LaunchQueue::advance, Moment::InBackward); });
}

void Session::yieldToModel() {
  if (!round_)
    return;
  guarded([&] { launch(&LaunchQueue::yieldToModel, Moment::InBackward); });
}

Session::SentStatus Session::close(bool threw, bool callbacksFollow) {
  launch(&LaunchQueue::finish, threw ? Moment::AfterThrow : Moment::AfterBackward);
  round_.reset();

  llvm::SmallVector<size_t> sizes;
  for (const Member& member : members_)
    sizes.push_back(member.parameters);
  Status status(rounds_ + std::exchange(failedUnwrapped_, 0), transport_->size(), sizes);
  // After a throw, the trainer's thread may be at the gradients already.
  for (size_t i = 0; i < members_.size() && !threw; ++i) {
    Replica* replica = members_[i].held.get();
    Report report = replica ? replica->report() : Report{.wrapper = kDropped};
    report.wrapper |= callbacksFollow ? kCallbacksFollow : 0;
    status.write(i, report);
    if (replica && replica->participant.syncs() && replica->violation(report.gradients))
      status.add(RankFact::LeftPlan, transport_->rank());
    if (replica && replica->participant.pass.hasLeftForward && !join_)
      status.add(RankFact::LeftForward, transport_->rank());
    if ((report.wrapper & kSyncs) && replica->late && replica->late->isDueAfterRound())
      status.add(RankFact::HasLateParameters, transport_->rank());
  }
  if (threw)
    status.add(RankFact::Threw, transport_->rank());
  return {status, transport_->merge(status.words, Combine::Or)};
}

void Session::receive(SentStatus& sent, bool threw) {
  Status& status = sent.status;
  status.words = sent.merge->receive();
  if (!status.roundsAgree())
    throw std::runtime_error("the ranks have begun different numbers of rounds, because an earlier "
                             "backward pass threw on only some of them");
  const auto failed = status.ranksThat(RankFact::Threw);
  if (std::ssize(failed) != (threw ? transport_->size() : 0))
    throw std::runtime_error(compose("backward threw on {0}, but not on all", nameRanks(failed)));
}

// A rank that skipped a backward pass has a forward left over. So has one that evaluated with
// gradients on, or took another batch after a bad one, which is harmless. So this only warns, once.
void Session::noteLeftForwards(const Status& status) {
  const llvm::SmallVector<int> suspects = status.ranksThat(RankFact::LeftForward);
  if (suspects.empty() || std::ssize(suspects) == transport_->size())
    return;
  const bool isFirst = suspicion_.empty();
  suspicion_ = compose("Before round {0}, only {1} ran a forward with gradients on that no "
                       "backward pass has used, and so may have skipped one.",
                       rounds_, nameRanks(suspects));
  if (isFirst) {
    host_.warn("gradplan: " + suspicion_ +
               " Skip a backward pass on all ranks or on none, and evaluate under no_grad().");
  }
}

llvm::SmallVector<std::pair<Replica*, Report>, 1> Session::readSyncing(const Status& status) const {
  llvm::SmallVector<std::pair<Replica*, Report>, 1> syncing;
  for (size_t i = 0; i < members_.size(); ++i) {
    Report report = status.read(i);
    if (!(report.wrapper & kSyncs))
      continue;
    if (report.wrapper & kDropped)
      throw std::runtime_error("some ranks train a wrapper that others have dropped");
    syncing.emplace_back(members_[i].held.get(), std::move(report));
  }
  return syncing;
}

std::optional<std::string> Session::reduce(const Status& status) {
  auto syncing = readSyncing(status);
  // Before any is reduced, as replicas can share parameters.
  for (auto& [replica, report] : syncing) {
    if (allHaveInputs())
      replica->examine(report);
  }

  std::optional<std::string> violation;
  for (const auto& [replica, report] : syncing) {
    replica->reduce(*transport_, report);
    if (!violation)
      violation = replica->violation(report.gradients);
  }
  std::optional<std::string> drift;
  for (const auto& [replica, report] : syncing) {
    if (auto complaint = replica->conclude(*transport_, report, allHaveInputs()))
      drift = std::move(complaint);
    if ((report.wrapper & kCallbacksFollow) && allHaveInputs())
      stage_ = Stage::AwaitsFollowUp;
    if (join_)
      join_->conclude(replica->joinPolicy());
    replica->releaseDeleted(report);
  }
  if (drift || !violation)
    return drift;
  const auto ranks = status.ranksThat(RankFact::LeftPlan);
  return compose("gradplan: round {0} left the plan on {1}: {2}. The gradients are correct; "
                 "without strict=True, training would go on.",
                 rounds_, ranks.empty() ? "a rank that skipped a wrapper" : nameRanks(ranks),
                 *violation);
}

void Session::average(bool callbacksFollow) {
  if (stage_ == Stage::Pending && (round_ || hasRole(Role::Synced)))
    complete(Presence::Wrapped, callbacksFollow);
}

void Session::finish() {
  average(/*callbacksFollow=*/false);
  if (stage_ == Stage::Pending && hasRole(Role::Unwrapped) && meet())
    complete(Presence::Unwrapped);
  if (stage_ == Stage::AwaitsFollowUp) {
    stage_ = Stage::Done;
    guarded([&] { followUp(); });
  }
}

bool Session::meetFor(Meeting meeting) {
  const bool haveMet = transport_->meet(position_ + static_cast<Position>(meeting));
  if (haveMet)
    passCollective(); // No collective may follow, and the next meeting needs a new position.
  return haveMet;
}

bool Session::meet() {
  // If ranks that are out of inputs could not come, the round's own collectives must do.
  if (!joinPolicies().empty() && !transport_->canAttendAll())
    return true;
  requireInStep();
  bool haveMet = false;
  rounds_ += 1; // An error names the round that this would be.
  guarded([&] { haveMet = meetFor(Meeting::UnwrappedPass); });
  rounds_ -= 1;
  if (haveMet)
    return true;
  for (Replica* replica : heldReplicas())
    replica->participant.stayLocal();
  if (!std::exchange(hasWarnedOfLocalPass_, true)) {
    host_.warn(compose(
        "gradplan: rank {0} ran a backward pass that no forward of the wrapper feeds, "
        "and another rank did not, so its gradients were not averaged. If that is meant, run it "
        "under no_sync().",
        transport_->rank()));
  }
  return false;
}

void Session::followUp() {
  llvm::for_each(heldReplicas(), std::mem_fn(&Replica::beginFollowUp));
  SentStatus sent = close(/*threw=*/false);
  receive(sent, /*threw=*/false);
  for (const auto& [replica, report] : readSyncing(sent.status))
    replica->followUp(*transport_, report);
}

std::optional<std::string> Session::reduceLate(const Status& status) {
  if (status.ranksThat(RankFact::HasLateParameters).empty())
    return std::nullopt;
  bool hasAdopted = false;
  std::optional<std::string> complaint;
  for (const auto& [replica, report] : readSyncing(status)) {
    if (!replica->late)
      continue;
    hasAdopted |= replica->late->adoptAfterRound(*transport_);
    memberOf(*replica)->parameters = replica->weights().size();
    if (auto own = replica->complainOfLateParameters(*transport_))
      complaint = std::move(own);
  }
  if (hasAdopted)
    followUp();
  return complaint;
}

void Session::shadow() {
  hold();
  const auto replicas = heldReplicas();
  const auto atEnd = llvm::make_scope_exit([&] {
    llvm::for_each(replicas, std::mem_fn(&Replica::endPass));
    release();
  });
  llvm::for_each(replicas, std::mem_fn(&Replica::beginShadow));
  try {
    complete(Presence::OutOfInputs);
  } catch (const std::exception&) {
    abandon();
    throw;
  }
}

void Session::complete(Presence presence, bool callbacksFollow) {
  for (const Replica* replica : heldReplicas()) {
    if (const PassRecord* record = replica->participant.pass.record;
        record && replica->participant.syncs())
      record->requireSupported();
  }
  stage_ = Stage::Done;
  if (!round_) {
    requireInStep();
    rounds_ += 1;
  }
  std::optional<std::string> violation;
  guarded([&] {
    if (!round_)
      open(presence);
    SentStatus sent = close(/*threw=*/false, callbacksFollow);
    receive(sent, /*threw=*/false);
    moveTo(positionAfterRound(rounds_));
    noteLeftForwards(sent.status);
    violation = reduce(sent.status);
    if (auto complaint = reduceLate(sent.status); !violation)
      violation = std::move(complaint);
  });
  if (violation) {
    stage_ = Stage::Done; // All ranks throw, so none runs its callbacks.
    throw std::runtime_error(*violation);
  }
}

// Waiting here would hold the exception back, perhaps until the timeout. The next forward waits.
void Session::abandon() noexcept {
  if (!round_ && stage_ != Stage::AwaitsFollowUp) {
    // Nothing was sent. The count shows at the next round if other ranks did not fail as well.
    if (stage_ == Stage::Pending && hasRole(Role::Synced))
      rounds_ += 1;
    else if (stage_ == Stage::Pending && hasRole(Role::Unwrapped))
      failedUnwrapped_ += 1;
    stage_ = Stage::Done;
    return;
  }
  stage_ = Stage::Done;
  try {
    guarded([&] {
      abandoned_ = close(/*threw=*/true);
      moveTo(positionAfterRound(rounds_));
    });
  } catch (const std::exception& error) {
    if (failure_.empty())
      fail(compose(": {0}", host_.describe(error)));
  }
}

} // namespace gradplan
