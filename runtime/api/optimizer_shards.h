#pragma once

#include "runtime/api/coordinator.h"
#include "runtime/protocol/memory/state_shards.h"

#include <unistd.h>

namespace gradplan {

/// The part of sharding one optimizer that involves other ranks. Its owner keeps the state.
///
/// The trainer's thread calls it, and any thread may call `ask`. Do not hold the GIL.
class OptimizerShards : public std::enable_shared_from_this<OptimizerShards> {
public:
  /// Empty if no wrapper would ever shard. Otherwise it changes whenever one may now want to.
  static std::optional<int64_t> occasion();
  /// Null unless one of their wrappers may want to. `name` is the optimizer's type.
  static std::shared_ptr<OptimizerShards> consider(const std::vector<at::Tensor>& parameters,
                                                   std::string name);
  /// Waits while other ranks may still ask for state: after a failure, only for as long as they do.
  /// Then it answers no more.
  static void beforeExit(bool hasFailed);

  OptimizerShards(const WrappedModel& wrapper, const std::vector<at::Tensor>& parameters,
                  std::string name);

  /// Whether the parameter is the wrapper's, and so can have an owner.
  bool covers(const at::Tensor& parameter) const { return model_.find(parameter).has_value(); }
  /// Takes what the whole optimizer would add to the device, for good and during a step.
  bool isNeeded(int64_t newState, int64_t temporaries) const {
    return !headroom_ || headroom_->after(newState, temporaries) < 0;
  }
  bool isAskedFor() const { return !headroom_; }
  int rank() const { return channel_->rank(); }

  /// From the first step that is sharded, `answer` gives other ranks this one's state, on a thread
  /// of ours. It is kept until the optimizer is gone on all ranks.
  PeerRequests::Answer answer;

  /// Returns each parameter's owner, if it has one yet, or nothing if the state must stay whole
  /// from now on. `settings` must be the same on ranks that would make the same step.
  std::optional<std::vector<std::optional<int>>>
  beginStep(const std::vector<at::Tensor>& parameters, const std::string& settings, bool hasLoaded);
  /// Sends the new weights to all ranks.
  void endStep() const;
  /// Gives `explain` the reason.
  void keepWhole(const std::string& reason);
  /// Set by that, if the user has asked for sharding or the state was sharded until now.
  std::optional<std::string> warning;

  PeerRequests::Parts ask(int owner, uint32_t question) const;

private:
  /// Those of the group that have the first of the parameters. The first may have been replaced.
  BackwardPass::Models wrappers() const;
  std::optional<std::string> obstacleIn(const std::vector<at::Tensor>& parameters, StepVote& vote);
  void startServing();
  void show(const Sharding& sharding) const;

  std::string name_;
  Model model_;
  std::shared_ptr<Session> session_;
  Channel* channel_;
  PeerRequests* requests_ = nullptr;
  pid_t process_ = getpid();
  /// Empty if the user has asked for sharding.
  std::optional<Headroom> headroom_;
  StateShards shards_;
  /// Each wrapper's rounds at the latest step, by its serial number.
  std::map<uint64_t, int64_t> rounds_;
};

} // namespace gradplan
