#pragma once

#include "runtime/protocol/round.h"
#include "runtime/protocol/status.h"
#include "runtime/torch/attendance.h"
#include "runtime/torch/meeting.h"
#include "runtime/torch/skip_watch.h"

namespace gradplan {

/// The rounds of one process group, which all of its wrappers share.
///
/// A round's collectives are, in order: an opening if it needs one, the buckets, the status, and
/// whatever the status calls for. If final callbacks run after that on any rank, a follow-up ends
/// the round: another status, and a repair of what backward passes in them added. Its replicas own
/// it, and the coordinator's lock guards it.
class Session : public std::enable_shared_from_this<Session> {
public:
  Session(const Group& group, const SideBackendFactory& makeSideBackend, c10::Device device)
      : channel_(group, makeSideBackend, device) {}

  const Channel& channel() const { return channel_; }
  Meetings& meetings() { return meetings_; }

  /// A collective. Starts with `newcomer`, and with the wrappers of the group's previous session
  /// that every rank still has. That one may have ended on some ranks, or be out of step.
  void succeed(Session* previous, const std::shared_ptr<Replica>& newcomer);

  /// Throws if an earlier round left the ranks out of step.
  void requireInStep();

  void collectReplicas(std::vector<std::shared_ptr<Replica>>& replicas) const;
  /// Keeps the live replicas alive until `unpin`, and appends them.
  void pin(std::vector<Replica*>& replicas);
  void unpin();

  /// These follow the events of a backward pass, and do nothing unless it is a round here.
  void begin(bool createsGraph);
  void advance();
  void yieldToModel();
  /// Averages, if the pass is known to be a round. Call it after the last contribution.
  void average(const BackwardTracer* tracer, bool callbacksFollow);
  /// Does whatever is left. Call it after the last final callback.
  void finish(const BackwardTracer* tracer);
  /// Issues the rest of the round's collectives without waiting, and tells the other ranks why.
  void abandon() noexcept;

  /// A whole round, on a rank that is out of inputs.
  void shadow();

private:
  struct Member {
    std::weak_ptr<Replica> replica;
    size_t parameters;
    /// That of the channel that it first joined, which names it on all ranks.
    int64_t generation;
    std::shared_ptr<Replica> pinned;
  };

  /// A round that has issued its first collective.
  struct OpenRound {
    Opening opening;
    Channel::Merge merge;
    /// Known once the other ranks' openings are in.
    std::vector<Replica*> order;
    std::optional<Round> launches;
  };

  /// How far the current pass has come here.
  enum class Stage : uint8_t { Pending, AwaitsFollowUp, Done };

  struct SentStatus {
    Status status;
    Channel::Merge merge;
  };

  llvm::SmallVector<Replica*> pinnedReplicas() const;
  bool hasRole(Replica::Role role) const;
  bool allHaveInputs() const { return !attendance_ || attendance_->isFull(); }
  /// Whether all ranks run the unwrapped pass. If not, it stays local.
  bool meet();
  void refuseIfUnsupported() const;
  void open(Presence presence);
  Round& awaitLaunchOrder(OpenRound& round);
  void launch(void (Round::*step)(Round::Launch), Moment moment);
  SentStatus close(bool threw, bool callbacksFollow = false);
  /// Waits for the status, and throws unless the round ended the same way on all ranks.
  void receive(SentStatus& sent, bool threw);
  /// The wrappers that any rank syncs, with all ranks' facts.
  llvm::SmallVector<std::pair<Replica*, Report>, 1> readSyncing(const Status& status) const;
  /// Returns the complaint of a strict wrapper, if one has any.
  std::optional<std::string> reduce(const Status& status, const BackwardTracer* tracer);

  /// Opens the round if need be, and ends it.
  void complete(Presence presence, const BackwardTracer* tracer, bool callbacksFollow = false);
  void followUp();

  /// Runs `step`. If that throws, the ranks can no longer be trusted to be in step. The
  /// exception is a lack of memory in an open round, which can be abandoned like any other.
  void guarded(llvm::function_ref<void()> step);
  void fail(llvm::StringRef cause);

  Channel channel_;
  Meetings meetings_{channel_};
  std::vector<Member> members_;
  /// Counts abandoned rounds too.
  uint64_t rounds_ = 0;
  /// Unwrapped passes that threw since the last round. Only another such round must agree on it.
  uint64_t failedUnwrapped_ = 0;
  Stage stage_ = Stage::Pending;
  bool createsGraph_ = false;
  bool hasWarnedOfLocalPass_ = false;
  std::optional<Attendance> attendance_;
  std::optional<OpenRound> round_;
  std::optional<SentStatus> abandoned_;
  SkipWatch skips_;
  std::string failure_;
};

} // namespace gradplan
