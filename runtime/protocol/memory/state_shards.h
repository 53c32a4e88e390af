#pragma once

#include "runtime/protocol/session.h"

#include <llvm/ADT/DenseMap.h>

namespace gradplan {

/// Why an optimizer's step cannot be sharded.
enum class WholeReason : uint8_t { NotOnAllRanks, Differs, NotAveraged, LoadedAlone };

/// One rank's view of an optimizer that is about to step.
struct StepVote {
  /// Digests of its type and parameters, and of its hyperparameters.
  uint64_t optimizer = 0;
  uint64_t settings = 0;
  /// Those with a gradient.
  ParameterIds stepped;
  /// Whether those gradients come from a round.
  bool isAveraged = true;
  /// Whether its state has been replaced since its last step.
  bool hasLoaded = false;
};

/// Decides, with the other ranks, whether each step of one optimizer is left to the owners.
///
/// That is right only if all ranks would have made the same step. No owner steps before all ranks
/// have come, so until then any rank can read the state of the previous step.
class StateShards {
public:
  StateShards(std::vector<Parameter> parameters, ShardReason reason)
      : parameters_(std::move(parameters)), sharding_{reason} {}

  /// Waits for the other ranks. With no reason against it, each stepped parameter then has an
  /// owner. After a reason, the optimizer stays whole, and this must not be called again.
  std::optional<WholeReason> beginStep(Session& session, const StepVote& vote);

  const Sharding& sharding() const { return sharding_; }
  std::optional<int> ownerOf(ParameterId id) const;
  /// The broadcasts that must follow the step.
  const std::vector<Broadcast>& due() const { return due_; }

  /// Names it on all ranks, from its first step on. Before that, give the least that is free here.
  int64_t serial = 0;
  bool hasStepped() const { return steps_ > 0; }

private:
  void assign(const ParameterIds& stepped, int ranks);

  std::vector<Parameter> parameters_;
  Sharding sharding_;
  llvm::DenseMap<ParameterId, int> owners_;
  std::vector<Broadcast> due_;
  int64_t steps_ = 0;
};

} // namespace gradplan
