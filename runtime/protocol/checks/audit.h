#pragma once

#include "runtime/protocol/messages/status.h"
#include "runtime/protocol/transport.h"
#include "runtime/protocol/weights.h"

namespace gradplan {

/// Checks a wrapper's first rounds in full: that the ranks have the same weights, and each mean
/// against one that shares nothing with the buckets. One thread calls it at a time.
class Audit {
public:
  Audit(const Weights& weights, int64_t rounds) : weights_(weights), rounds_(rounds) {}
  virtual ~Audit() = default;

  bool isOver() const { return passed_ >= rounds_ || failure_; }
  bool hasFailed() const { return failure_.has_value(); }
  bool hasPassedARound() const { return passed_ > 0; }
  /// One line on the rounds so far.
  std::string verdict() const;

  /// Call around a launch, which may take a part of these gradients away from `.grad`.
  virtual void beforeLaunch(const ParameterIds& ids) = 0;
  virtual void afterLaunch(const ParameterIds& ids) = 0;
  /// Collectives. Call the first after the last contribution, and the second once the gradients
  /// are the means. A communication hook may rightly give something else, so it skips the means.
  void beforeAveraging(const Report& merged, int64_t round, bool hasCommHook);
  void afterAveraging(const Transport& transport, const Report& merged, int64_t round,
                      bool hasCommHook);
  virtual void endPass() = 0;

private:
  virtual void keepLocalValues() = 0;
  /// A collective. The largest error of this rank's mean that rounding does not explain, or 0.
  virtual double errorOf(ParameterId id) const = 0;

  void fail(int64_t round, ParameterId id, llvm::StringRef finding);

  const Weights& weights_;
  int64_t rounds_;
  int64_t passed_ = 0;
  bool hasSkippedMeans_ = false;
  std::optional<std::string> failure_;
};

} // namespace gradplan
