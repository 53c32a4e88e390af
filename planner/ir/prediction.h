#pragma once

#include "planner/ir/profile.h"

namespace gradplan {

/// One operation's time on the link, from the start of backward.
struct Transfer {
  Microseconds readyAt = 0;
  Microseconds start = 0;
  Microseconds end = 0;
  int64_t bytes = 0;
};

/// How a step would go under one program.
struct StepPrediction {
  /// One for each of the program's buckets, and of its row exchanges.
  std::vector<Transfer> buckets;
  std::vector<Transfer> rowExchanges;
  /// All gradients that have no room in a bucket, and all new weights of a sharded optimizer.
  Transfer late;
  Transfer broadcasts;
  /// The whole step, and the part of it that communication adds.
  Microseconds duration = 0;
  Microseconds exposed = 0;
};

/// The bytes of all tensors on the device.
struct MemoryParts {
  int64_t weights = 0;
  int64_t gradients = 0;
  int64_t buckets = 0;
  int64_t optimizer = 0;
  int64_t activations = 0;
  int64_t temporaries = 0;

  int64_t total() const {
    return weights + gradients + buckets + optimizer + activations + temporaries;
  }
};

struct MemoryPoint {
  Site site;
  /// From the start of the step.
  Microseconds at = 0;
  MemoryParts parts;
};

enum class RemedyKind : uint8_t {
  Shard,
  Checkpoints,
  SmallerBatch,
  ChunkedLoss,
  GradientViews,
  EightBitOptimizer,
  Adapters,
  Quantize,
  NoCheckpoints,
  LargerBatch,
  MemoryBudget,
  BudgetToFit,
  ShardOptimizer
};

template <>
struct Spelling<RemedyKind> {
  static constexpr std::array words{
      "shard",         "checkpoints",   "smaller-batch",  "chunked-loss",   "gradient-views",
      "adamw-8bit",    "adapters",      "quantize",       "no-checkpoints", "larger-batch",
      "memory-budget", "budget-to-fit", "shard-optimizer"};
};

/// A change that would make a job fit, or use its spare memory.
struct Remedy {
  RemedyKind kind = RemedyKind::Shard;
  /// What it frees, takes, shards or lowers the peak to.
  int64_t bytes = 0;
  /// The batch, or the number of shards.
  int64_t count = 0;
  /// What it saves in each micro-batch.
  Microseconds time = 0;
};

/// The memory and speed of a steady step on one rank, with all its micro-batches and its optimizer.
struct JobPrediction {
  std::vector<MemoryPoint> curve;
  MemoryPoint peak;
  /// What the device needs beyond the peak.
  int64_t margin = 0;
  /// Empty if the device's size is not known.
  std::optional<bool> fits;
  Microseconds duration = 0;
  double tokensPerSecond = 0;
  double samplesPerSecond = 0;
  std::vector<Remedy> remedies;
};

/// What the cost model says of a plan. Reports print it.
struct Prediction {
  StepPrediction planned;
  StepPrediction withDdpBuckets;
  /// For findings that have the step's memory.
  std::optional<JobPrediction> job;

  MemoryPoint peak() const { return job ? job->peak : MemoryPoint(); }
};

} // namespace gradplan
