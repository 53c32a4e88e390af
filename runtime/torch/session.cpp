#include "runtime/torch/session.h"

#include "planner/ir/error.h"
#include "runtime/torch/coordinator.h"
#include "runtime/torch/failure.h"

#include <llvm/ADT/ScopeExit.h>

namespace gradplan {

void Session::succeed(Session* previous, const std::shared_ptr<Replica>& newcomer) {
  std::vector<Member> candidates =
      previous ? std::exchange(previous->members_, {}) : std::vector<Member>();
  candidates.push_back({newcomer, newcomer->model().size(), channel_.generation(), nullptr});
  // Ranks may have forgotten different ones, so they list them by age: 0 is the newcomer.
  const auto ageOf = [&](const Member& member) {
    return channel_.generation() - member.generation;
  };
  Words isMissing(channel_.maxOverRanks({ageOf(candidates.front())}).front() + 1, 1);
  for (Member& member : candidates) {
    member.pinned = member.replica.lock();
    isMissing[ageOf(member)] = member.pinned ? 0 : 1;
  }
  isMissing = channel_.maxOverRanks(std::move(isMissing));

  for (Member& member : candidates) {
    const bool stays = isMissing[ageOf(member)] == 0;
    if (const auto replica = std::move(member.pinned))
      replica->session = stays ? shared_from_this() : nullptr;
    if (stays)
      members_.push_back(member);
  }
}

void Session::guarded(llvm::function_ref<void()> step) {
  // A trainer may catch these and live on, so no closed connection would tell the other ranks.
  const auto failAlone = [&](llvm::StringRef cause) {
    fail(compose(": {0}", cause));
    if (SideChannel* side = channel_.side())
      side->peers().name(channel_.rank());
  };
  if (failure_.empty()) {
    try {
      const at::NoGradGuard noGrad;
      step();
      return;
    } catch (const Interruption& interruption) {
      failAlone(interruption.what());
      interruption.rethrow_nested();
    } catch (const LostContact& error) {
      fail(describeLoss(channel_, pinnedReplicas(), error) + '\n' + skips_.suspicion());
    } catch (const c10::OutOfMemoryError& error) {
      if (!round_)
        failAlone(messageOf(error));
      throw; // Trainers catch it by its type.
    } catch (const std::exception& error) {
      fail(compose(": {0}", messageOf(error)));
    }
  }
  throw std::runtime_error(compose(
      "gradplan: {0}\nThe ranks are out of step. Restart, or wrap the model again on all ranks.",
      failure_));
}

void Session::fail(llvm::StringRef cause) {
  failure_ = compose("round {0}{1}", rounds_, cause.rtrim());
  round_.reset();
}

llvm::SmallVector<Replica*> Session::pinnedReplicas() const {
  llvm::SmallVector<Replica*> replicas;
  for (const Member& member : members_) {
    if (member.pinned)
      replicas.push_back(member.pinned.get());
  }
  return replicas;
}

void Session::requireInStep() {
  guarded([&] {
    if (auto sent = std::exchange(abandoned_, std::nullopt))
      receive(*sent, /*threw=*/true);
  });
}

void Session::collectReplicas(std::vector<std::shared_ptr<Replica>>& replicas) const {
  for (const Member& member : members_) {
    if (auto replica = member.replica.lock())
      replicas.push_back(std::move(replica));
  }
}

void Session::pin(std::vector<Replica*>& replicas) {
  for (Member& member : members_) {
    member.pinned = member.replica.lock();
    if (member.pinned)
      replicas.push_back(member.pinned.get());
  }
}

void Session::unpin() {
  for (Member& member : members_)
    member.pinned.reset();
  stage_ = Stage::Pending;
}

bool Session::hasRole(Replica::Role role) const {
  return llvm::any_of(members_, [&](const Member& member) {
    return member.pinned && member.pinned->role() == role;
  });
}

void Session::begin(bool createsGraph) {
  createsGraph_ = createsGraph;
  if (!hasRole(Replica::Role::Synced))
    return;
  requireInStep();
  rounds_ += 1;
  guarded([&] { open(Presence::Wrapped); });
}

void Session::open(Presence presence) {
  Coordinator::get().passCollectiveOn(*channel_.group());
  meetings_.beginRound(rounds_);
  Opening opening;
  attendance_ = Attendance::announce(pinnedReplicas(), presence);
  if (presence != Presence::Unwrapped || attendance_)
    failedUnwrapped_ = 0;
  if (attendance_) {
    opening.presences.resize(channel_.size());
    opening.presences[channel_.rank()] = presence;
  }
  if (members_.size() > 1) {
    llvm::SmallVector<RollCall::Entry> entries;
    for (const Member& member : members_) {
      const Replica* replica = member.pinned.get();
      entries.push_back(
          {!replica, replica && replica->syncs(), replica ? replica->lastForward() : 0});
    }
    opening.rollCall.emplace(entries);
  }

  Channel::Merge merge = channel_.merge(opening.encode(), Combine::Max);
  OpenRound& round = round_.emplace(OpenRound{std::move(opening), std::move(merge)});
  // Only a roll call can come in while backward runs. When it does decides what is late.
  if (attendance_ || !round.opening.rollCall || at::globalContext().deterministicAlgorithms())
    awaitLaunchOrder(round);
  if (attendance_)
    attendance_->count(round.opening.presences);
  channel_.divideBy(attendance_ ? std::optional(attendance_->divisor()) : std::nullopt);
}

Round& Session::awaitLaunchOrder(OpenRound& round) {
  if (round.launches)
    return *round.launches;
  round.opening.decode(channel_.receive(std::move(round.merge)));
  if (const std::optional<RollCall>& rollCall = round.opening.rollCall) {
    for (const size_t index : rollCall->launchOrder())
      round.order.push_back(members_[index].pinned.get());
    for (size_t index = members_.size(); index-- > 0;) {
      if (rollCall->isDroppedEverywhere(index))
        members_.erase(members_.begin() + static_cast<ptrdiff_t>(index));
    }
  } else {
    round.order.push_back(members_.front().pinned.get());
  }
  std::vector<Progress*> progress(round.order.size());
  llvm::transform(round.order, progress.begin(), [](Replica* r) { return &r->progress(); });
  return round.launches.emplace(std::move(progress));
}

void Session::launch(void (Round::*step)(Round::Launch), Moment moment) {
  if (!round_)
    return;
  OpenRound& round = *round_;
  (awaitLaunchOrder(round).*step)([&](size_t wrapper, size_t bucket) {
    round.order[wrapper]->launch(channel_, bucket, moment);
  });
}

void Session::advance() {
  if (!round_)
    return;
  if (round_->launches ? round_->launches->canAdvance() : Channel::isDue(round_->merge))
    guarded([&] { launch(&Round::advance, Moment::InBackward); });
}

void Session::yieldToModel() {
  if (!round_)
    return;
  guarded([&] { launch(&Round::yieldToModel, Moment::InBackward); });
}

Session::SentStatus Session::close(bool threw, bool callbacksFollow) {
  launch(&Round::finish, threw ? Moment::AfterThrow : Moment::AfterBackward);
  round_.reset();

  llvm::SmallVector<size_t> sizes;
  for (const Member& member : members_)
    sizes.push_back(member.parameters);
  Status status(rounds_ + std::exchange(failedUnwrapped_, 0), channel_.size(), sizes);
  // After a throw, the trainer's thread may be at the gradients already.
  for (size_t i = 0; i < members_.size() && !threw; ++i) {
    const Replica* replica = members_[i].pinned.get();
    Report report = replica ? replica->report() : Report{.wrapper = kDropped};
    report.wrapper |= callbacksFollow ? kCallbacksFollow : 0;
    status.write(i, report);
    if (replica && replica->syncs() && replica->violation(report.gradients))
      status.add(RankFact::LeftPlan, channel_.rank());
    if (replica && replica->hasLeftForward() && !attendance_)
      status.add(RankFact::LeftForward, channel_.rank());
  }
  if (threw)
    status.add(RankFact::Threw, channel_.rank());
  Channel::Merge merge = channel_.merge(toWords(status.bytes()), Combine::Or);
  return {std::move(status), std::move(merge)};
}

void Session::receive(SentStatus& sent, bool threw) {
  Status& status = sent.status;
  copyFromWords(channel_.receive(std::move(sent.merge)), status.bytes());
  if (!status.roundsAgree())
    throw std::runtime_error("the ranks have begun different numbers of rounds, because an earlier "
                             "backward pass threw on only some of them");
  const auto failed = status.ranksThat(RankFact::Threw);
  if (std::ssize(failed) != (threw ? channel_.size() : 0))
    throw std::runtime_error(compose("backward threw on {0}, but not on all", nameRanks(failed)));
}

llvm::SmallVector<std::pair<Replica*, Report>, 1> Session::readSyncing(const Status& status) const {
  llvm::SmallVector<std::pair<Replica*, Report>, 1> syncing;
  for (size_t i = 0; i < members_.size(); ++i) {
    Report report = status.read(i);
    if (!(report.wrapper & kSyncs))
      continue;
    if (report.wrapper & kDropped)
      throw std::runtime_error("some ranks train a wrapper that others have dropped");
    syncing.emplace_back(members_[i].pinned.get(), std::move(report));
  }
  return syncing;
}

std::optional<std::string> Session::reduce(const Status& status, const BackwardTracer* tracer) {
  auto syncing = readSyncing(status);
  // Before any is reduced, as replicas can share parameters.
  for (auto& [replica, report] : syncing) {
    if (allHaveInputs())
      replica->findUnseenWrites(channel_, report);
  }

  std::vector<const Gradient*> gradients;
  for (const auto& [replica, report] : syncing)
    llvm::append_range(gradients, llvm::make_pointer_range(replica->gradients()));
  separateOverlapping(gradients);

  std::optional<std::string> violation;
  for (const auto& [replica, report] : syncing) {
    replica->reduce(channel_, report);
    if (!violation)
      violation = replica->violation(report.gradients);
  }
  std::optional<std::string> drift;
  for (const auto& [replica, report] : syncing) {
    replica->conclude(channel_, report, tracer);
    if (auto complaint = replica->compareWeights(channel_, report, allHaveInputs()))
      drift = std::move(complaint);
    if ((report.wrapper & kCallbacksFollow) && allHaveInputs())
      stage_ = Stage::AwaitsFollowUp;
    if (attendance_)
      attendance_->conclude(*replica);
  }
  if (drift || !violation)
    return drift;
  const auto ranks = status.ranksThat(RankFact::LeftPlan);
  return compose("gradplan: round {0} left the plan on {1}: {2}. The gradients are correct; "
                 "without strict=True, training would go on.",
                 rounds_, ranks.empty() ? "a rank that skipped a wrapper" : nameRanks(ranks),
                 *violation);
}

void Session::refuseIfUnsupported() const {
  for (const Replica* replica : pinnedReplicas()) {
    if (!replica->syncs())
      continue;
    TORCH_CHECK(!createsGraph_,
                "gradplan: backward(create_graph=True) is not supported, because the average over "
                "ranks would not be part of the graph. Use torch.autograd.grad, or no_sync().");
    if (const auto refusal = replica->refusal())
      throw std::runtime_error("gradplan: " + *refusal);
  }
}

void Session::average(const BackwardTracer* tracer, bool callbacksFollow) {
  if (stage_ == Stage::Pending && (round_ || hasRole(Replica::Role::Synced)))
    complete(Presence::Wrapped, tracer, callbacksFollow);
}

void Session::finish(const BackwardTracer* tracer) {
  average(tracer, /*callbacksFollow=*/false);
  if (stage_ == Stage::Pending && hasRole(Replica::Role::Unwrapped) && meet())
    complete(Presence::Unwrapped, tracer);
  if (stage_ == Stage::AwaitsFollowUp)
    followUp();
}

bool Session::meet() {
  if (!Attendance::allowsMeetings(pinnedReplicas(), channel_))
    return true;
  requireInStep();
  bool haveMet = false;
  rounds_ += 1; // An error names the round that this would be.
  guarded([&] { haveMet = meetings_.meet(); });
  rounds_ -= 1;
  if (haveMet)
    return true;
  llvm::for_each(pinnedReplicas(), std::mem_fn(&Replica::stayLocal));
  if (!std::exchange(hasWarnedOfLocalPass_, true)) {
    TORCH_WARN(
        "gradplan: rank ", channel_.rank(),
        " ran a backward pass that no forward of the wrapper feeds, and another rank did "
        "not, so its gradients were not averaged. If that is meant, run it under no_sync().");
  }
  return false;
}

void Session::followUp() {
  stage_ = Stage::Done;
  guarded([&] {
    llvm::for_each(pinnedReplicas(), std::mem_fn(&Replica::beginFollowUp));
    SentStatus sent = close(/*threw=*/false);
    receive(sent, /*threw=*/false);
    for (const auto& [replica, report] : readSyncing(sent.status))
      replica->followUp(channel_, report);
  });
}

void Session::shadow() {
  std::vector<Replica*> replicas;
  pin(replicas);
  const auto release = llvm::make_scope_exit([&] {
    llvm::for_each(replicas, std::mem_fn(&Replica::endPass));
    unpin();
  });
  llvm::for_each(replicas, std::mem_fn(&Replica::beginShadow));
  try {
    complete(Presence::OutOfInputs, nullptr);
  } catch (const std::exception&) {
    abandon();
    throw;
  }
}

void Session::complete(Presence presence, const BackwardTracer* tracer, bool callbacksFollow) {
  refuseIfUnsupported();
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
    meetings_.endRound(rounds_);
    skips_.observe(sent.status, channel_.size(), rounds_);
    violation = reduce(sent.status, tracer);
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
    if (stage_ == Stage::Pending && hasRole(Replica::Role::Synced))
      rounds_ += 1;
    else if (stage_ == Stage::Pending && hasRole(Replica::Role::Unwrapped))
      failedUnwrapped_ += 1;
    stage_ = Stage::Done;
    return;
  }
  stage_ = Stage::Done;
  try {
    guarded([&] {
      abandoned_ = close(/*threw=*/true);
      meetings_.endRound(rounds_);
    });
  } catch (const std::exception& error) {
    if (failure_.empty())
      fail(compose(": {0}", messageOf(error)));
  }
}

} // namespace gradplan
