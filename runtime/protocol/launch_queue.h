#pragma once

#include "runtime/protocol/progress.h"

#include <llvm/ADT/STLExtras.h>

#include <optional>

namespace gradplan {

/// The launch order of one round on one process group: events in, launches out.
///
/// Given the same wrappers and schedules, every rank launches the same buckets in the same order,
/// and the same ones between any two of the model's collectives, whatever contributions it saw.
class LaunchQueue {
public:
  /// Takes a position in `wrappers`, and a bucket of that wrapper.
  using Launch = llvm::function_ref<void(size_t wrapper, size_t bucket)>;

  /// The wrappers launch one after another, in this order.
  explicit LaunchQueue(std::vector<Progress*> wrappers) : wrappers_(std::move(wrappers)) {}

  /// Launches the buckets that are due. Call it after each contribution.
  void advance(Launch launch);
  /// False if `advance` would do nothing, as it does after most contributions.
  bool canAdvance() const;

  /// The model is about to issue a collective. Launches every bucket whose place is before it,
  /// due or not. Before one that the plan does not know, that is all of them.
  void yieldToModel(Launch launch);

  /// Backward is over. Launches what is left.
  void finish(Launch launch);

private:
  bool mayGoNow(const Progress& progress, size_t bucket) const;
  void launchWhile(llvm::function_ref<bool(const Progress&, size_t)> mayGo, Launch launch);

  std::vector<Progress*> wrappers_;
  size_t current_ = 0;
  uint32_t modelCollectives_ = 0;
};

} // namespace gradplan
