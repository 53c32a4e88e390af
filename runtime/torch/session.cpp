#include "runtime/torch/session.h"

#include "planner/ir/error.h"
#include "runtime/torch/failure.h"
#include "runtime/torch/interleaving.h"
#include "runtime/torch/meeting.h"

#include <llvm/ADT/ScopeExit.h>

#include <list>
#include <mutex>

namespace gradplan {

namespace {

void keepOpenForever(const Channel& channel) {
  static auto* const neverClosed = new std::list<Channel>;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  neverClosed->push_back(channel);
}

} // namespace

// Closing a backend waits for its collectives. If the other ranks are stuck, that would keep a rank
// that has failed from exiting, and its launcher from learning of it.
Session::~Session() {
  if (channel_.isBusy())
    keepOpenForever(channel_);
}

void Session::succeed(Session* previous, const std::shared_ptr<Replica>& newcomer) {
  std::vector<Member> candidates =
      previous ? std::exchange(previous->members_, {}) : std::vector<Member>();
  candidates.push_back({newcomer, newcomer->model().size(), channel_.generation(), nullptr});
  std::vector<uint8_t> aliveEverywhere(channel_.generation() + 1);
  for (Member& member : candidates) {
    member.pinned = member.replica.lock();
    aliveEverywhere[member.generation] = member.pinned ? 1 : 0;
  }
  channel_.merge(aliveEverywhere, c10d::ReduceOp::MIN).receive(aliveEverywhere);

  for (Member& member : candidates) {
    const bool stays = aliveEverywhere[member.generation] != 0;
    if (const auto replica = std::move(member.pinned))
      replica->session = stays ? shared_from_this() : nullptr;
    if (stays)
      members_.push_back(member);
  }
}

void Session::guarded(llvm::function_ref<void()> step) {
  if (failure_.empty()) {
    try {
      const at::NoGradGuard noGrad;
      step();
      return;
    } catch (const Interruption& interruption) {
      fail(compose(": {0}", interruption.what()));
      interruption.rethrow_nested();
    } catch (const LostContact& error) {
      fail(describeLoss(channel_, pinnedReplicas(), error) + '\n' + skips_.suspicion());
    } catch (const c10::Error& error) {
      fail(compose(": {0}", error.what_without_backtrace()));
    } catch (const std::exception& error) {
      fail(compose(": {0}", error.what()));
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
  guarded([&] {
    attend(Presence::Wrapped);
    open(&task);
  });
}

void Session::attend(Presence presence) {
  attendance_ = Attendance::take(channel_, pinnedReplicas(), presence);
  channel_.divideBy(attendance_ ? std::optional(attendance_->divisor()) : std::nullopt);
}

// Ranks that ran their chains in different orders could issue the model's collectives so, should
// it begin to have any.
void Session::interleaveIfAllCan(const Replica& replica, const engine::GraphTask* task) const {
  const bool isSafe = task && rounds_ > 1 && !modelHasCollectives_;
  const Interleaving order = isSafe ? Interleaving(*task, replica.forwardNodes()) : Interleaving();
  if (channel_.isSameOnAllRanks(order.fingerprint()))
    order.apply();
}

void Session::open(const engine::GraphTask* task) {
  OpenRound& round = round_.emplace();
  if (members_.size() == 1) {
    if (const Replica& replica = *members_.front().pinned; replica.interleaves())
      interleaveIfAllCan(replica, task);
    return;
  }
  llvm::SmallVector<RollCall::Entry> entries;
  for (const Member& member : members_) {
    const Replica* replica = member.pinned.get();
    entries.push_back(
        {!replica, replica && replica->syncs(), replica ? replica->lastForward() : 0});
  }
  RollCall rollCall(entries);
  Channel::Merge merge = channel_.merge(rollCall.bytes(), c10d::ReduceOp::MAX);
  round.rollCall.emplace(std::move(rollCall), std::move(merge));
}

Round& Session::awaitLaunchOrder(OpenRound& round) {
  if (round.launches)
    return *round.launches;
  if (round.rollCall) {
    auto& [rollCall, merge] = *round.rollCall;
    merge.receive(rollCall.bytes());
    for (const size_t index : rollCall.launchOrder())
      round.order.push_back(members_[index].pinned.get());
    for (size_t index = members_.size(); index-- > 0;) {
      if (rollCall.isDroppedEverywhere(index))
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
  const auto& [rollCall, order, launches] = *round_;
  if (launches ? launches->canAdvance() : !rollCall || rollCall->second.isDone())
    guarded([&] { launch(&Round::advance, Moment::InBackward); });
}

void Session::yieldToModel() {
  if (!round_)
    return;
  modelHasCollectives_ = true;
  guarded([&] {
    launch(&Round::yieldToModel, Moment::InBackward);
    fenceBuckets();
  });
}

// Each of NCCL's communicators has its own stream, so the host's order alone is not the device's.
void Session::fenceBuckets() const {
  if (channel_.usesNccl())
    llvm::for_each(pinnedReplicas(), std::mem_fn(&Replica::fenceBuckets));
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
  Channel::Merge merge = channel_.merge(status.bytes(), c10d::ReduceOp::BOR);
  return {std::move(status), std::move(merge)};
}

void Session::receive(SentStatus& sent, bool threw) {
  Status& status = sent.status;
  sent.merge.receive(status.bytes());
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

  std::optional<std::string> violation;
  for (const auto& [replica, report] : syncing) {
    replica->reduce(channel_, report.gradients);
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
  guarded([&] {
    std::optional<std::string> occasion;
    if (!round_) {
      attend(presence);
      // Attendance has shown already that the ranks are in a round of one kind.
      if (presence == Presence::Unwrapped && !attendance_)
        meetOtherRanks(channel_, occasion.emplace(std::to_string(rounds_)));
      open(nullptr);
    }
    SentStatus sent = close(/*threw=*/false);
    receive(sent, /*threw=*/false);
    if (occasion)
      clearMeeting(channel_, *occasion);
    skips_.observe(channel_, sent.status, rounds_, pinnedReplicas());
    violation = reduce(sent.status, tracer);
  });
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
    guarded([&] {
      abandoned_ = close(/*threw=*/true);
      fenceBuckets();
    });
  } catch (const std::exception&) { // NOLINT(bugprone-empty-catch): `failure_` keeps it for later.
  }
}

} // namespace gradplan
