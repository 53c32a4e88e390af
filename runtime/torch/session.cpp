#include "runtime/torch/session.h"

#include "planner/ir/error.h"
#include "runtime/torch/failure.h"
#include "runtime/torch/interleaving.h"
#include "runtime/torch/meeting.h"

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
}

bool Session::hasRole(Replica::Role role) const {
  return llvm::any_of(members_, [&](const Member& member) {
    return member.pinned && member.pinned->role() == role;
  });
}

void Session::begin(const engine::GraphTask& task) {
  if (!hasRole(Replica::Role::Synced))
    return;
  requireInStep();
  rounds_ += 1;
  guarded([&] { open(Presence::Wrapped, &task); });
}

void Session::open(Presence presence, const engine::GraphTask* task) {
  Opening opening;
  attendance_ = Attendance::announce(pinnedReplicas(), presence);
  if (attendance_) {
    opening.presences.resize(channel_.size());
    opening.presences[channel_.rank()] = presence;
  } else if (presence == Presence::Unwrapped) {
    meetOtherRanks(channel_, rounds_);
  }

  Interleaving interleaving;
  if (members_.size() > 1) {
    llvm::SmallVector<RollCall::Entry> entries;
    for (const Member& member : members_) {
      const Replica* replica = member.pinned.get();
      entries.push_back(
          {!replica, replica && replica->syncs(), replica ? replica->lastForward() : 0});
    }
    opening.rollCall.emplace(entries);
  } else if (const Replica& replica = *members_.front().pinned; replica.interleaves()) {
    // Ranks that ran their chains in different orders could issue the model's collectives so,
    // should it begin to have any.
    if (task && rounds_ > 1 && !modelHasCollectives_)
      interleaving = Interleaving(*task, replica.forwardNodes());
    opening.order = interleaving.fingerprint();
  }

  Channel::Merge merge = channel_.merge(opening.encode(), Combine::Max);
  OpenRound& round = round_.emplace(OpenRound{std::move(opening), std::move(merge)});
  // Only a roll call can come in while backward runs. When it does decides what is late.
  if (attendance_ || !round.opening.rollCall || at::globalContext().deterministicAlgorithms())
    awaitLaunchOrder(round);
  if (round.opening.order)
    interleaving.apply();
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
  modelHasCollectives_ = true;
  guarded([&] { launch(&Round::yieldToModel, Moment::InBackward); });
}

Session::SentStatus Session::close(bool threw) {
  launch(&Round::finish, threw ? Moment::AfterThrow : Moment::AfterBackward);
  round_.reset();

  llvm::SmallVector<size_t> sizes;
  for (const Member& member : members_)
    sizes.push_back(member.parameters);
  Status status(rounds_, channel_.size(), sizes);
  // After a throw, the trainer's thread may be at the gradients already.
  for (size_t i = 0; i < members_.size() && !threw; ++i) {
    const Replica* replica = members_[i].pinned.get();
    const Report report = replica ? replica->report() : Report{.wrapper = kDropped};
    status.write(i, report);
    if (replica && replica->syncs() && replica->violation(report.gradients))
      status.add(RankFact::LeftPlan, channel_.rank());
    if (replica && replica->leftovers().count > 0 && !attendance_)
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

std::optional<std::string> Session::reduce(const Status& status, const BackwardTracer* tracer) {
  llvm::SmallVector<std::pair<Replica*, Report>, 1> syncing;
  for (size_t i = 0; i < members_.size(); ++i) {
    Report report = status.read(i);
    if (!(report.wrapper & kSyncs))
      continue;
    if (report.wrapper & kDropped)
      throw std::runtime_error("some ranks train a wrapper that others have dropped");
    syncing.emplace_back(members_[i].pinned.get(), std::move(report));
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
  for (const auto& [replica, report] : syncing) {
    replica->conclude(channel_, report, tracer);
    if (attendance_)
      attendance_->conclude(*replica);
  }
  if (!violation)
    return std::nullopt;
  const auto ranks = status.ranksThat(RankFact::LeftPlan);
  return compose("gradplan: round {0} left the plan on {1}: {2}. The gradients are correct; "
                 "without strict=True, training would go on.",
                 rounds_, ranks.empty() ? "a rank that skipped a wrapper" : nameRanks(ranks),
                 *violation);
}

void Session::finish(const BackwardTracer* tracer) {
  if (round_ || hasRole(Replica::Role::Synced))
    complete(Presence::Wrapped, tracer);
  else if (hasRole(Replica::Role::Unwrapped))
    complete(Presence::Unwrapped, tracer);
}

void Session::shadow() {
  std::vector<Replica*> replicas;
  pin(replicas);
  const auto release = llvm::make_scope_exit([&] {
    llvm::for_each(replicas, std::mem_fn(&Replica::endPass));
    unpin();
  });
  llvm::for_each(replicas, std::mem_fn(&Replica::beginShadow));
  complete(Presence::OutOfInputs, nullptr);
}

void Session::complete(Presence presence, const BackwardTracer* tracer) {
  if (!round_) {
    requireInStep();
    rounds_ += 1;
  }
  std::optional<std::string> violation;
  try {
    guarded([&] {
      if (!round_)
        open(presence, nullptr);
      SentStatus sent = close(/*threw=*/false);
      receive(sent, /*threw=*/false);
      if (presence == Presence::Unwrapped)
        clearMeeting(channel_, rounds_);
      skips_.observe(channel_, sent.status, rounds_, pinnedReplicas());
      violation = reduce(sent.status, tracer);
    });
  } catch (const c10::OutOfMemoryError&) {
    if (round_)
      abandon();
    throw;
  }
  if (violation)
    throw std::runtime_error(*violation);
}

// Waiting here would hold the exception back, perhaps until the timeout. The next forward waits.
void Session::abandon() noexcept {
  if (!round_) {
    // Nothing was sent. The count shows at the next round if other ranks did not fail as well.
    rounds_ += hasRole(Replica::Role::Synced) || hasRole(Replica::Role::Unwrapped) ? 1 : 0;
    return;
  }
  try {
    guarded([&] { abandoned_ = close(/*threw=*/true); });
  } catch (const std::exception& error) {
    if (failure_.empty())
      fail(compose(": {0}", messageOf(error)));
  }
}

} // namespace gradplan
