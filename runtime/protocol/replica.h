#pragma once

#include "runtime/protocol/checks/audit.h"
#include "runtime/protocol/checks/drift_watch.h"
#include "runtime/protocol/checks/idle_watch.h"
#include "runtime/protocol/join_state.h"
#include "runtime/protocol/late_parameters.h"
#include "runtime/protocol/memory/budget_watch.h"
#include "runtime/protocol/participant.h"
#include "runtime/protocol/planning/plan_keeper.h"

namespace gradplan {

/// When a bucket is launched.
enum class Moment : uint8_t { InBackward, AfterBackward, AfterThrow };

/// Totals on this rank.
struct RoundCounts {
  int64_t rounds = 0;
  int64_t bucketsLaunched = 0;
  int64_t bucketsOverlapped = 0;
  int64_t repairs = 0;
};

/// One wrapper on one rank, and its part in each stage of a round. One thread calls it at a time.
class Replica {
public:
  /// Throws a `Mismatch` for a given plan that does not fit.
  Replica(Weights& weights, Gradients& gradients, const Host& host, const PlanSettings& settings);

  Participant participant;
  Reducer reducer;
  PlanKeeper plans;
  BudgetWatch memory;
  /// Set it before the first round, on all ranks alike.
  std::unique_ptr<Audit> audit;
  /// Null on all ranks if the parameters never change.
  LateParameters* late = nullptr;

  const Weights& weights() const { return weights_; }
  const RoundCounts& counts() const { return counts_; }
  ParameterIds neverTrained() const { return idle_.neverTrained(); }
  bool hasTrained(ParameterId id) const { return idle_.hasTrained(id); }

  /// These ids stand for new parameters. Call between rounds, on all ranks alike.
  void noteNewParameters(const ParameterIds& ids);
  /// A collective, which warns of late parameters that stay local. If `strict`, it returns that.
  std::optional<std::string> complainOfLateParameters(const Transport& transport) const;

  const std::optional<JoinPolicy>& joinPolicy() const { return joinPolicy_; }
  /// Gives a rank that was out of inputs its own gradients back.
  void setJoinPolicy(std::optional<JoinPolicy> policy);

  /// Returns whether the optimizer has stepped before with no round since, though syncing is on.
  bool noteOptimizerStep(int64_t optimizer);
  /// Names one of them whose gradient is not the latest mean. If `strict`, it throws that.
  std::optional<std::string> complainOfStep(const ParameterIds& stepped);

  /// Stands in for a backward pass, on a rank that is out of inputs.
  void beginShadow();
  void endPass();

  // The stages of a round, in order. Replicas can share parameters, so all take one stage before
  // any takes the next.

  void launch(size_t bucket, Moment moment);
  Report report();
  /// Only while all ranks have inputs.
  void examine(Report& merged);
  void reduce(const Transport& transport, const Report& merged);
  /// Plans if need be, and runs the checks. Returns a failure of the audit, or if `strict`, what
  /// would be a warning of drift.
  std::optional<std::string> conclude(const Transport& transport, const Report& merged,
                                      bool allHaveInputs);
  /// Lets go of the late parameters that all ranks have deleted.
  void releaseDeleted(const Report& merged);
  /// These average what backward passes in final callbacks have added since the round.
  void beginFollowUp();
  void followUp(const Transport& transport, const Report& merged);

  /// If `strict`, how the round left the plan, if it did.
  std::optional<std::string> violation(llvm::ArrayRef<uint8_t> facts) const;

private:
  /// Null once it is over.
  Audit* openAudit() const { return audit && !audit->isOver() ? audit.get() : nullptr; }

  const Weights& weights_;
  const Host& host_;
  bool isStrict_;
  IdleWatch idle_;
  DriftWatch drift_;
  std::optional<JoinPolicy> joinPolicy_;
  RoundCounts counts_;
};

} // namespace gradplan
