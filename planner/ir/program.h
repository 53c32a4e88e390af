#pragma once

#include "planner/ir/tape.h"

namespace gradplan {

/// Why a bucket holds no more than it does.
enum class BucketReason : uint8_t { Deadline, Cap, Varies, Rest };

template <>
inline constexpr std::array kSpelling<BucketReason>{"deadline", "cap", "varies", "rest"};

/// Each gradient starts at a multiple of this many bytes in its bucket, as vector kernels need.
inline constexpr int64_t kSlotAlignment = 16;

/// The room that a gradient takes in a bucket if another follows it.
constexpr int64_t slotBytes(int64_t bytes) {
  return (bytes + kSlotAlignment - 1) / kSlotAlignment * kSlotAlignment;
}

/// A gradient that an operation averages, and how many contributions it expects first. For a split
/// table, those are its dense uses.
struct Operand {
  ParameterId parameter = 0;
  uint32_t contributions = 1;

  bool operator==(const Operand&) const = default;
};

/// An all-reduce during backward, of dense gradients of one lane that are packed together.
struct Bucket {
  BucketReason reason = BucketReason::Rest;
  /// Its place among the model's own collectives: after this many, and before the next.
  uint32_t after = 0;
  /// How many all-reduces of equal size carry it.
  uint32_t pieces = 1;
  std::vector<Operand> operands;

  ParameterIds parameters() const;
  int64_t bytes(llvm::ArrayRef<Parameter> model) const;
  /// The size of its largest all-reduce, which carries the padding too.
  int64_t pieceBytes(llvm::ArrayRef<Parameter> model) const;

  bool operator==(const Bucket&) const = default;
};

/// Why gradients are in no bucket.
enum class LateReason : uint8_t { Sparse, Unplaced, NoRoom };

template <>
inline constexpr std::array kSpelling<LateReason>{"sparse", "unplaced", "no-room"};

/// Averages gradients when backward has ended.
struct LateReduction {
  LateReason reason = LateReason::Unplaced;
  std::vector<Operand> operands;

  bool operator==(const LateReduction&) const = default;
};

/// Why a table is split: all of it, or its part from lookups, would go too late to be hidden.
enum class RowsReason : uint8_t { Untied, Tied };

template <>
inline constexpr std::array kSpelling<RowsReason>{"untied", "tied"};

/// Splits an embedding table. When backward has ended, it averages the rows that have changed since
/// the table's bucket went, if there is one.
struct RowExchange {
  RowsReason reason = RowsReason::Untied;
  ParameterId table = 0;

  bool operator==(const RowExchange&) const = default;
};

/// Why a segment runs as it does under a memory budget. Only the first two keep all that it saves.
/// `ChangesState` stands only in plans of version 2.
enum class CheckpointReason : uint8_t {
  Free,
  Fits,
  Partly,
  NoRoom,
  FirstStep,
  Rerun,
  Nested,
  Collectives,
  ChangesState,
  Detached,
  Custom,
  Foreign
};

template <>
inline constexpr std::array kSpelling<CheckpointReason>{
    "free",   "fits",        "partly",        "no-room",  "first-step", "rerun",
    "nested", "collectives", "changes-state", "detached", "custom",     "foreign"};

constexpr bool keepsActivations(CheckpointReason reason) {
  return reason <= CheckpointReason::Fits;
}

/// For a segment that has taken this many of its evictions.
CheckpointReason reasonAfter(llvm::ArrayRef<Eviction> evictions, size_t taken);

struct CheckpointChoice {
  CheckpointReason reason = CheckpointReason::NoRoom;
  /// Its place among the findings' segments.
  uint32_t segment = 0;
  /// How many of its evictions it takes. Only `Partly` has this.
  uint32_t evictions = 0;

  /// Those of the segment's evictions that it does not take.
  llvm::ArrayRef<Eviction> spared(llvm::ArrayRef<Eviction> all) const {
    return reason <= CheckpointReason::Partly ? all.drop_front(evictions) : all.take_front(0);
  }

  bool operator==(const CheckpointChoice&) const = default;
};

/// Which saved tensors each segment keeps, and so need no recompute.
struct BudgetPlan {
  int64_t bytes = 0;
  /// The peak when none does.
  int64_t least = 0;
  std::vector<CheckpointChoice> choices;

  bool operator==(const BudgetPlan&) const = default;
};

/// Why the optimizer's state is sharded.
enum class ShardReason : uint8_t { NoRoom, Asked };

template <>
inline constexpr std::array kSpelling<ShardReason>{"no-room", "asked"};

/// Sends new weights of one lane, packed together, from the rank that has updated them.
struct Broadcast {
  uint32_t owner = 0;
  ParameterIds parameters;

  bool operator==(const Broadcast&) const = default;
};

/// Only a parameter's owner keeps its optimizer state. The broadcasts follow each optimizer step.
struct Sharding {
  ShardReason reason = ShardReason::NoRoom;
  std::vector<Broadcast> broadcasts;

  bool operator==(const Sharding&) const = default;
};

/// What a memory budget does beside evicting, in the order in which it resorts to them.
enum class Saving : uint8_t { ChunkedLoss, OneCopy, ShardedOptimizer };

template <>
inline constexpr std::array kSpelling<Saving>{"chunked-loss", "one-copy", "sharded-optimizer"};

/// What the runtime does in each round, in order. It repairs whatever the operations have missed.
struct Program {
  std::vector<Bucket> buckets;
  std::vector<LateReduction> lateReductions;
  std::vector<RowExchange> rowExchanges;
  std::optional<BudgetPlan> budget;
  /// Buckets take memory only as gradients move into them, since there is no room for both.
  bool hasLazyBuckets = false;
  std::optional<Sharding> sharding;
  /// Cross-entropy is computed in chunks, since it does not fit whole.
  bool chunksLoss = false;

  bool splits(ParameterId table) const;
  /// The gradients that are averaged late because their buckets do not fit.
  ParameterIds withoutRoom() const;

  bool operator==(const Program&) const = default;
};

/// The fewest pieces that keep each within `capBytes`, or at one element where the cap is less.
uint32_t piecesWithin(int64_t elements, DType dtype, int64_t capBytes);

/// Under a budget, the cap on a broadcast's buffer and on that of a late all-reduce, given the
/// bytes of all gradients. A larger tensor travels alone, in its own memory. At most
/// `kBuffersInFlight` buffers exist at a time.
int64_t smallBufferBytes(int64_t gradientBytes);
inline constexpr int kBuffersInFlight = 2;

/// Groups the parameters of each lane within the cap, in whatever order. A larger one stays alone.
std::vector<ParameterIds> packWithin(llvm::ArrayRef<Parameter> parameters, ParameterIds ids,
                                     int64_t capBytes);

} // namespace gradplan
