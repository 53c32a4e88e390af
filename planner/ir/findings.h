#pragma once

#include "planner/ir/link.h"
#include "planner/ir/profile.h"
#include "planner/ir/remedy.h"

#include <optional>
#include <string>
#include <vector>

namespace gradplan {

enum class SegmentKind : uint8_t { Reentrant, NonReentrant };

template <>
inline constexpr std::array kSpelling<SegmentKind>{"reentrant", "non-reentrant"};

/// What a segment's tape shows.
struct Recording {
  /// When its forward ends, from the start of the step.
  Microseconds at = 0;
  std::vector<Eviction> evictions;
  std::vector<std::string> obstacles;

  bool operator==(const Recording&) const = default;
};

/// A checkpointed part of the model.
struct Segment {
  SegmentKind kind = SegmentKind::Reentrant;
  /// The backward node that recomputed it.
  std::string node;
  std::optional<uint32_t> forward;
  /// How many reentrant segments are around it.
  uint32_t depth = 0;
  /// When it is recomputed, how long that takes, and the activation memory that it saves.
  Microseconds at = 0;
  Microseconds recompute = 0;
  int64_t savedBytes = 0;
  /// The trainable parameters inside it, at any depth.
  ParameterIds parameters;
  /// The module that was checkpointed. It is empty if that is the model itself, or is not known.
  std::string module;
  /// Its recompute does more than make activations, so leaving it out could be noticed.
  bool hasCollectives = false;
  bool changesState = false;
  std::optional<Recording> recording;

  bool operator==(const Segment&) const = default;
};

/// One that has no recording is evicted whole.
std::vector<Eviction> evictionsOf(const Segment& segment);

/// A parameter that is used more than once in an iteration.
struct Sharing {
  ParameterId parameter = 0;
  /// Several modules hold it.
  bool tied = false;
  /// One forward uses it more often than modules hold it.
  bool reused = false;
  /// It is also used outside any forward of the wrapper, as in a weight penalty.
  bool outside = false;
  uint32_t uses = 0;
  uint32_t forwards = 0;

  bool operator==(const Sharing&) const = default;
};

/// In rising order of what the trace shows.
enum class UnusedCause : uint8_t { Unknown, Unread, NoGrad, DeadEnd, DetachedSegment };

template <>
inline constexpr std::array kSpelling<UnusedCause>{"unknown", "unread", "no-grad", "dead-end",
                                                   "detached-segment"};

/// A trainable parameter that got no gradient.
struct Unused {
  ParameterId parameter = 0;
  UnusedCause cause = UnusedCause::Unknown;

  bool operator==(const Unused&) const = default;
};

/// When a gradient is complete.
struct Completion {
  ParameterId parameter = 0;
  /// Zero for a gradient that only earlier micro-batches add to.
  uint32_t contributions = 0;
  Microseconds at = 0;
  /// How many of the model's own collectives come first.
  uint32_t after = 0;
  /// Sparse gradients travel at the end of the round, outside buckets.
  bool sparse = false;

  bool operator==(const Completion&) const = default;
};

/// An embedding table, whose lookups add to only some rows of its dense gradient.
struct Table {
  ParameterId parameter = 0;
  /// Rows looked up on one rank, counting repeats.
  uint32_t lookups = 0;
  /// Its other uses, as by a tied output projection, and when the last has its gradient.
  uint32_t denseUses = 0;
  Microseconds denseAt = 0;
  uint32_t denseAfter = 0;

  bool operator==(const Table&) const = default;
};

/// The first thing to go wrong under stock DDP. Those from `Twice` on raise.
enum class DdpFault : uint8_t {
  None,
  Unwrapped,
  Early,
  Late,
  Twice,
  Hidden,
  Unreached,
  Unused,
  UnusedOutput,
  Accumulation
};

/// Whether DDP goes on without an error, as it also does with no fault at all.
inline bool isSilent(DdpFault fault) {
  return fault < DdpFault::Twice;
}

template <>
inline constexpr std::array kSpelling<DdpFault>{
    "works",  "unwrapped", "early",  "late",          "twice",
    "hidden", "unreached", "unused", "unused-output", "accumulation"};

/// What stock DDP would do with steps like the traced one.
struct DdpVerdict {
  DdpSetting setting = DdpSetting::Default;
  DdpFault fault = DdpFault::None;
  /// The first that it would trip over, if the fault has one.
  std::optional<ParameterId> parameter;

  bool operator==(const DdpVerdict&) const = default;
};

/// What a step itself holds at one moment, in bytes.
struct MemorySample {
  Site site;
  /// From the start of the step.
  Microseconds at = 0;
  int64_t gradients = 0;
  /// What a forward or a recompute has made and keeps for backward.
  int64_t activations = 0;
  int64_t temporaries = 0;

  int64_t total() const { return gradients + activations + temporaries; }

  bool operator==(const MemorySample&) const = default;
};

/// A step's memory over time, less what the optimizer and the program add.
struct MemoryUse {
  Job job;
  /// From the start of the step.
  Microseconds backwardAt = 0;
  /// The highest in each slice of time. The last is of what is left for the optimizer's step.
  std::vector<MemorySample> samples;
  /// The step was traced with its cross-entropy in chunks.
  bool hasChunkedLoss = false;
  /// What would make the job fit, or else use the memory that it leaves.
  std::vector<Remedy> remedies;

  bool operator==(const MemoryUse&) const = default;
};

/// What the analyses saw of an iteration. docs/formats.md has the text form.
struct Findings {
  std::vector<Parameter> parameters;
  std::optional<Link> link;
  std::vector<Segment> segments;
  std::vector<Sharing> shared;
  std::vector<Unused> unused;
  std::vector<Completion> completions;
  std::vector<Table> tables;
  /// How long backward took, and how many collectives the model issued in it.
  Microseconds duration = 0;
  uint32_t collectives = 0;
  /// Some steps skip gradients that others have, so backward may end much sooner.
  bool varies = false;
  /// How long the forwards that feed it took.
  Microseconds forwardDuration = 0;
  /// The parameters of the checkpoints that leak, which get only part of their gradients.
  ParameterIds leaks;
  std::vector<DdpVerdict> verdicts;
  std::vector<std::string> assumptions;
  std::optional<MemoryUse> memory;

  bool operator==(const Findings&) const = default;
};

/// Of the parameters that get a gradient.
int64_t trainedBytes(const Findings& findings);

llvm::Error verify(const Findings& findings);

} // namespace gradplan
