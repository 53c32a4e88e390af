#pragma once

#include "planner/ir/program.h"
#include "runtime/protocol/messages/status.h"

namespace gradplan {

/// What a rank can tell of one gradient without reading its values.
struct GradientState {
  enum class Layout : uint8_t { Missing, Dense, Sparse, Unsupported };

  Layout layout = Layout::Missing;
  bool isTrainable = false;
  /// Since `settle`. Autograd's contributions show in both, and the trainer's writes in the second,
  /// unless they went through `.data` or a kernel.
  bool hasContribution = false;
  bool hasChanged = false;
  bool hasChangedSinceLaunch = false;
  /// Through `.data` or by a kernel. It is only a suspicion.
  bool mayBeWrittenSinceLaunch = false;
  /// Gradients are meant to live in their buckets, and this one cannot now, or did not last round.
  bool needsCopy = false;
  bool isCopied = false;
};

/// One wrapper's gradients, and the buckets in which they are averaged. It decides nothing.
///
/// One thread calls it at a time. All ranks make the same calls of those marked as collectives.
class Gradients {
public:
  virtual ~Gradients() = default;

  /// Lays out the program's buckets. Call between rounds.
  virtual void follow(const Program& program) = 0;

  virtual GradientState inspect(ParameterId id) const = 0;
  /// Whether a parameter had been cast, moved or reshaped when its bucket went.
  virtual bool hadMisfit(size_t launchedBuckets) const = 0;
  /// Whether the bucket has gone and not come back.
  virtual bool isStuck(size_t bucket) const = 0;
  /// The split tables of which this round sent most rows late. The same on all ranks.
  virtual const ParameterIds& crowdedTables() const = 0;
  /// Whether the trainer averages dense gradients, by `runCommHook`.
  virtual bool hasCommHook() const = 0;
  /// How gradients travel, in a line that must be the same on all ranks.
  virtual std::string describeCompression() const = 0;

  /// A collective, which does not wait. A `blank` bucket carries zeros and leaves gradients alone.
  virtual void launch(size_t bucket, bool blank) = 0;
  /// Waits for the bucket. Its gradients whose route is `Route::Bucket` become their means.
  virtual void finishBucket(size_t bucket, llvm::ArrayRef<Route> routes) = 0;

  /// Collectives that make gradients their means, whatever the plan's buckets carried.
  /// Each pack gets a buffer. If `frugal`, a gradient that is alone is averaged in its own memory.
  virtual void repair(llvm::ArrayRef<ParameterIds> packs, bool frugal) = 0;
  virtual void runCommHook(const ParameterIds& ids) = 0;
  virtual void averageRows(ParameterId table) = 0;
  virtual void averageSparse(const ParameterIds& ids) = 0;

  /// A collective that reads values, and has the same result on all ranks.
  virtual ParameterIds findDiffering(const ParameterIds& unchanged) const = 0;

  /// Takes the gradient, as it is now, for one that all ranks share. `isCopied` changes that state.
  virtual void settle(ParameterId id, std::optional<bool> isCopied) = 0;
  /// Empties all gradients. `restore` puts back those that the first such call found.
  virtual void setAside() = 0;
  virtual void restore() = 0;
  /// Lets go of what one backward pass needed, even if it threw.
  virtual void endPass() = 0;
};

} // namespace gradplan
