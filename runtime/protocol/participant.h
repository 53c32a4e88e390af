#pragma once

#include "planner/ir/graph.h"
#include "runtime/protocol/planning/step_times.h"

#include <atomic>

namespace gradplan {

/// What a backward pass is to one wrapper.
enum class Role : uint8_t {
  /// The pass cannot add to its gradients: `autograd.grad`, or `inputs=` naming none of them.
  Excluded,
  /// None of its forwards feeds the pass, which may still reach its parameters.
  Unfed,
  /// Only forwards under `no_sync` feed the pass, or run in it.
  Local,
  /// A syncing forward feeds the pass, runs in it, or has armed the wrapper for it.
  Synced,
  /// It was `Unfed`, and is a round if all ranks run such a pass.
  Unwrapped,
  /// They do not.
  Missed,
  /// There is no pass: this rank is out of inputs, and follows the others' round.
  Shadow,
};

/// What only autograd can tell of a wrapper's part in the current pass.
class PassRecord {
public:
  virtual ~PassRecord() = default;

  /// Throws if the gradients of this pass cannot be averaged.
  virtual void requireSupported() const = 0;
  virtual bool isTraced() const = 0;
  virtual Graph trace() const = 0;
  virtual TimedStep times() const = 0;
};

/// Decides, from one wrapper's forwards, whether a backward pass is a round for it.
class Participant {
public:
  /// What lasts for one pass.
  struct Pass {
    Role role = Role::Excluded;
    /// Null on a rank that is out of inputs.
    const PassRecord* record = nullptr;
    /// An entry for each contribution.
    ParameterIds reached;
    /// A syncing forward has run in an `Excluded` pass, so a nested pass may be a round.
    bool mayNestRound = false;
    /// A syncing forward since the last round is unused.
    bool hasLeftForward = false;
    /// Another library's final callback could be at any `.grad`, so none may move into its bucket.
    bool sawOtherCallback = false;
    bool isAudited = false;
  };

  /// Whether the pass reaches a parameter that no other wrapper answers for.
  using ReachesOwn = llvm::function_ref<bool()>;

  /// DDP's `require_backward_grad_sync`. Any thread may use this, and one at a time the rest.
  std::atomic<bool> syncFlag = true;
  Pass pass;

  Role role() const { return pass.role; }
  bool syncs() const { return role() == Role::Synced || role() == Role::Unwrapped; }
  bool isArmed() const { return armed_ != Armed::No; }
  /// Higher for the wrapper that ran later.
  uint64_t lastForward() const { return lastForward_; }

  void noteForward(bool syncs);
  /// A checkpoint around the wrapper recomputes it, or a hook runs it.
  void noteForwardInBackward();
  void armNextPass() { armed_ = Armed::ForNextPass; }

  void beginPass(const PassRecord& record, bool mayAddToGradients);
  /// One of the wrapper's forwards has been found to feed the pass.
  void feed(bool syncs);
  /// Returns whether the contribution can be part of a round.
  bool reach(ParameterId id);
  /// Makes an `Unfed` pass `Synced`, if a forward has armed the wrapper.
  void claimIfArmed(ReachesOwn reachesOwn);
  /// The same once backward has ended. Without such a forward, the pass may become `Unwrapped`.
  void claimUnfed(ReachesOwn reachesOwn, bool syncsUnwrapped);
  /// Other ranks have not come to an `Unwrapped` pass.
  void stayLocal();
  void endPass();

private:
  enum class Armed : uint8_t {
    No,
    /// A syncing forward has run since the last round.
    ByForward,
    ForNextPass,
  };

  Armed armed_ = Armed::No;
  uint64_t lastForward_ = 0;
};

} // namespace gradplan
