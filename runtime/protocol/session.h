#pragma once

#include "runtime/protocol/errors.h"
#include "runtime/protocol/launch_queue.h"
#include "runtime/protocol/replica.h"

namespace gradplan {

/// The rounds of one process group, which all of its wrappers share.
///
/// A round's collectives are, in order: an opening if it needs one, the buckets, the status, and
/// whatever the status calls for. If final callbacks run after that on any rank, a follow-up ends
/// the round: another status, and a repair of what backward passes in them added. Parameters that
/// the round has adopted get a follow-up too. One thread calls it at a time.
class Session {
public:
  /// `onRound` is called as each round opens.
  Session(std::unique_ptr<SessionTransport> transport, const Host& host,
          std::function<void()> onRound = {})
      : transport_(std::move(transport)), host_(host), onRound_(std::move(onRound)) {}

  /// A collective. Starts with `newest`, and with the wrappers of the group's previous session
  /// that every rank still has. That one may have ended on some ranks, or be out of step.
  void succeed(Session* previous, const std::shared_ptr<Replica>& newest);
  bool has(const Replica& replica) { return memberOf(replica) != nullptr; }

  /// This rank goes on to a collective that all ranks of the group take part in.
  void passCollective() { moveTo(position_ + kPositionsPerCollective); }
  /// Waits until all ranks have come for this, or one has gone past it. Returns whether all came.
  bool meetFor(Meeting meeting);
  SessionTransport& transport() const { return *transport_; }
  /// While on, this rank is out of inputs, and will take part in whatever round the others run.
  void attendAll(bool on);

  /// Throws if an earlier round left the ranks out of step.
  void requireInStep();
  /// Call between passes. If the wrapper has new late parameters, this waits to learn whether the
  /// other ranks have too.
  void adoptLateParameters(Replica& replica);

  /// Call around each backward pass. No wrapper is freed in between.
  void hold();
  void release();

  /// These follow the events of a backward pass, and do nothing unless it is a round here.
  void begin();
  void advance();
  void yieldToModel();
  /// Averages, if the pass is known to be a round. Call it after the last contribution.
  void average(bool callbacksFollow);
  /// Does whatever is left. Call it after the last final callback.
  void finish();
  /// Issues the rest of the round's collectives without waiting, and tells the other ranks why.
  void abandon() noexcept;

  /// A whole round, on a rank that is out of inputs.
  void shadow();

private:
  struct Member {
    std::weak_ptr<Replica> replica;
    size_t parameters;
    /// That of the transport that it first joined, which names it on all ranks.
    int64_t generation;
    std::shared_ptr<Replica> held;
  };

  /// A round that has issued its first collective.
  struct OpenRound {
    Opening opening;
    std::unique_ptr<Transport::Message> merge;
    /// Known once the other ranks' openings are in.
    std::vector<Replica*> order;
    std::optional<LaunchQueue> launches;
  };

  /// How far the current pass has come here.
  enum class Stage : uint8_t { Pending, AwaitsFollowUp, Done };

  struct SentStatus {
    Status status;
    std::unique_ptr<Transport::Message> merge;
  };

  llvm::SmallVector<Replica*> heldReplicas() const;
  bool hasRole(Role role) const;
  bool allHaveInputs() const { return !join_ || join_->allHaveInputs(); }
  /// Whether all ranks run the unwrapped pass. If not, it stays local.
  bool meet();
  void moveTo(Position position);
  llvm::SmallVector<const JoinPolicy*> joinPolicies() const;
  void open(Presence presence);
  LaunchQueue& awaitLaunchOrder(OpenRound& round);
  void launch(void (LaunchQueue::*step)(LaunchQueue::Launch), Moment moment);
  SentStatus close(bool threw, bool callbacksFollow = false);
  /// Waits for the status, and throws unless the round ended the same way on all ranks.
  void receive(SentStatus& sent, bool threw);
  void noteLeftForwards(const Status& status);
  /// The wrappers that any rank syncs, with all ranks' facts.
  llvm::SmallVector<std::pair<Replica*, Report>, 1> readSyncing(const Status& status) const;
  /// Returns the complaint of a strict wrapper, if one has any.
  std::optional<std::string> reduce(const Status& status);

  /// Opens the round if need be, and ends it.
  void complete(Presence presence, bool callbacksFollow = false);
  /// Averages what has been added to the gradients since the round's status.
  void followUp();
  /// Adopts and averages the late parameters. Returns the complaint of a strict wrapper.
  std::optional<std::string> reduceLate(const Status& status);
  Member* memberOf(const Replica& replica);

  /// Runs `step`. If that throws, the ranks can no longer be trusted to be in step. The
  /// exception is a lack of memory in an open round, which can be abandoned like any other.
  void guarded(llvm::function_ref<void()> step);
  void fail(llvm::StringRef cause);
  /// Where the round stood, and who is missing.
  std::string describeLoss(const LostContact& error);

  std::unique_ptr<SessionTransport> transport_;
  const Host& host_;
  std::function<void()> onRound_;
  std::vector<Member> members_;
  /// Counts abandoned rounds too.
  uint64_t rounds_ = 0;
  /// Unwrapped passes that threw since the last round. Only another such round must agree on it.
  uint64_t failedUnwrapped_ = 0;
  Stage stage_ = Stage::Pending;
  Position position_ = 0;
  bool attendsAll_ = false;
  bool hasWarnedOfLocalPass_ = false;
  std::optional<JoinState> join_;
  std::optional<OpenRound> round_;
  std::optional<SentStatus> abandoned_;
  /// The latest suspicion of a skipped backward pass, which may explain a later failure.
  std::string suspicion_;
  std::string failure_;
};

} // namespace gradplan
