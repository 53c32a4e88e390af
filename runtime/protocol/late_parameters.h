#pragma once

#include "planner/ir/parameter.h"
#include "runtime/protocol/transport.h"

#include <set>

namespace gradplan {

/// A trainable parameter that the module has gained since it was wrapped, such as an adapter.
struct LateParameter {
  std::string name;
  /// Equal on ranks that can average it together. Empty if no bucket could hold its gradient.
  std::optional<uint64_t> key;
  bool hasGradient = false;
  /// A backward pass may still need its present values.
  bool isInGraph = false;
  /// It has taken the name of one that has had a gradient.
  bool replacesTrained = false;
};

/// Finds the late parameters that all ranks have, and has the wrapper adopt them.
///
/// The ranks try before a forward, so that the first gradient is that of rank 0's values. A rank
/// cannot wait there at every step for a parameter that only it has, so it tries once for each.
/// What that misses is adopted when a round has given it a gradient. One thread calls it at a time.
class LateParameters {
public:
  virtual ~LateParameters() = default;

  /// These say whether this rank has anything new to tell the others.
  bool isDueBeforeForward();
  bool isDueAfterRound() const;

  /// These are collectives, and return whether any was adopted. Ranks that come for different
  /// wrappers give different numbers, and so have nothing in common.
  bool adoptBeforeForward(const Transport& transport, int64_t wrapper);
  bool adoptAfterRound(const Transport& transport);

  /// Names those that have a gradient and stay local. It names each only once.
  std::optional<std::string> takeComplaint();

  /// Whether it was adopted, and nothing but the wrapper holds it any longer.
  virtual bool isDeleted(ParameterId id) const = 0;
  /// Frees these, whose ids and shapes stay. Call between rounds, on all ranks alike.
  virtual void release(const ParameterIds& ids) = 0;

private:
  virtual std::vector<LateParameter> list() const = 0;
  /// A collective, which copies rank 0's values. It takes places in `list`.
  virtual void adopt(llvm::ArrayRef<size_t> chosen) = 0;

  bool adoptCommon(const Transport& transport, llvm::ArrayRef<LateParameter> own, int64_t wrapper,
                   bool needsGradient);

  std::set<uint64_t> tried_;
  uint64_t adoptions_ = 0;
  /// A digest of the list when the ranks last compared theirs after a round.
  uint64_t compared_ = 0;
  std::set<std::string> reported_;
};

} // namespace gradplan
