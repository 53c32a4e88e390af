#pragma once

#include "planner/ir/parameter.h"
#include "runtime/protocol/messages/hops.h"

#include <llvm/ADT/ArrayRef.h>

namespace gradplan {

/// What a rank says of one gradient when a round ends. Once merged, what any rank said.
enum GradientFact : uint8_t {
  kDense = 1 << 0,
  kSparse = 1 << 1,
  /// It is not what the last round left there.
  kChanged = 1 << 2,
  /// Its bucket did not carry its final value.
  kLate = 1 << 3,
  kOffPlan = 1 << 4,
  kTrainable = 1 << 5,
  /// It cannot move into its bucket, so all ranks must keep sending copies.
  kNeedsCopy = 1 << 6,
  /// Clear only for an adopted parameter that nothing but the wrapper holds any longer.
  kKept = 1 << 7,
};

/// The same for a wrapper.
enum WrapperFact : uint8_t {
  kSyncs = 1 << 0,
  kDropped = 1 << 1,
  kTraced = 1 << 2,
  /// A parameter's type, shape, strides or device is not what its bucket was built for.
  kReshaped = 1 << 3,
  /// torch has been told to be deterministic, so no decision may read a clock.
  kDeterministic = 1 << 4,
  /// The device has yet to finish the checksum of the weights.
  kAwaitsChecksum = 1 << 5,
  /// Final callbacks are still to run, and may run backward passes of their own.
  kCallbacksFollow = 1 << 6,
  /// The ranks must compare what is left of their memory budgets.
  kReviewsMemory = 1 << 7,
};

/// The same for a rank, which speaks only of itself.
enum class RankFact : uint8_t {
  Threw,
  LeftPlan,
  /// It has run a syncing forward since the last round that no backward pass has used.
  LeftForward,
  /// It has news of parameters that came after wrapping.
  HasLateParameters,
};

/// How a gradient becomes the mean.
enum class Route : uint8_t { Untouched, Bucket, Repair, Gather };

/// These take the merged facts, so that all ranks choose alike.
inline bool needsMean(uint8_t facts) {
  return (facts & (kDense | kSparse)) && (facts & kChanged);
}
Route chooseRoute(uint8_t facts, bool launchedInBucket);

/// Scatters a number's bits, in the same way in every process, which `llvm::hash_value` may not.
uint64_t digest(uint64_t value);

/// A number with its complement. After an OR, the two overlap exactly if ranks differ.
struct Vote {
  /// Abstains.
  Vote() = default;
  explicit Vote(uint64_t number) : ones(number), zeros(~number) {}
  Vote(uint64_t ones, uint64_t zeros) : ones(ones), zeros(zeros) {}

  bool isUnanimous() const { return (ones & zeros) == 0; }

  uint64_t ones = 0;
  uint64_t zeros = 0;
};

/// One wrapper's part of a status.
struct Report {
  /// `WrapperFact`s.
  uint8_t wrapper = 0;
  /// A digest of how many contributions each gradient got.
  uint64_t contributions = 0;
  /// `GradientFact`s.
  std::vector<uint8_t> gradients;
  /// On a digest of the parameters' types and shapes, which saves a repair from comparing them.
  Vote layouts;
  /// On a checksum of the weights, in the few rounds that have one.
  Vote weights;

  ParameterIds trainable() const;
};

/// The one message that ends a round.
class Status {
public:
  Status(uint64_t round, int ranks, llvm::ArrayRef<size_t> parametersPerWrapper);

  /// Ranks merge theirs by `Combine::Or`.
  Words words;

  /// False once merged with the status of another round.
  bool roundsAgree() const { return (words[0] & words[1]) == 0; }

  void add(RankFact fact, int rank);
  llvm::SmallVector<int> ranksThat(RankFact fact) const;

  void write(size_t wrapper, const Report& report);
  Report read(size_t wrapper) const;

private:
  int ranks_;
  /// In words: where each wrapper's part starts, and how many parameters it has.
  llvm::SmallVector<std::pair<size_t, size_t>> sections_;
};

} // namespace gradplan
