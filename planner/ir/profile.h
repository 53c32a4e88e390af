#pragma once

#include "planner/ir/device.h"
#include "planner/ir/tape.h"
#include "planner/ir/training.h"

namespace gradplan {

/// `Update` is the optimizer's step.
enum class Stage : uint8_t { Forward, Recompute, Backward, Update };

template <>
inline constexpr std::array kSpelling<Stage>{"forward", "recompute", "backward", "update"};

/// Where a step is at some moment.
struct Site {
  Stage stage = Stage::Forward;
  /// The operator, such as `mm`.
  std::string name;
  /// The innermost module that it belongs to, which is empty for the model itself.
  std::string module;

  /// Whether the operator is part of a cross-entropy.
  bool isInLoss() const;

  bool operator==(const Site&) const = default;
};

/// An operator that does work on the device. A view does none.
struct Kernel {
  Site site;
  int64_t flops = 0;
  Arithmetic arithmetic = Arithmetic::Half;
  /// What it reads and writes.
  int64_t bytes = 0;
  /// On the profile's device.
  Microseconds duration = 1;

  bool operator==(const Kernel&) const = default;
};

/// A block of device memory. Its moments are positions in the list of kernels.
struct Allocation {
  int64_t bytes = 0;
  /// It is in use from the first of these, up to but not including the second. Without that, it
  /// outlives backward.
  uint32_t madeAt = 0;
  std::optional<uint32_t> freedAt;
  /// When it became a parameter's `.grad`.
  std::optional<uint32_t> gradientAt;

  bool operator==(const Allocation&) const = default;
};

/// One call of a segment under a memory budget. Its moments are positions in the list of kernels.
struct Replay {
  std::string module;
  /// Its place among the profile's tapes.
  uint32_t tape = 0;
  /// When its forward ended, and when backward reached it.
  uint32_t recordedAt = 0;
  uint32_t replayedAt = 0;

  bool operator==(const Replay&) const = default;
};

/// The size of a batch. A model that reads no text has no tokens.
struct BatchSize {
  int64_t samples = 0;
  int64_t tokens = 0;

  bool operator==(const BatchSize&) const = default;
};

/// One thing that a plan assumes of its job, in words.
struct Setting {
  std::string name;
  std::string value;
  /// The user did not choose it.
  bool isDefault = false;

  bool operator==(const Setting&) const = default;
};

/// What a traced step was run for, and on.
struct Job {
  Device device;
  Training training;
  BatchSize batch;
  /// The bytes of the parameters and buffers.
  int64_t weights = 0;
  std::vector<Setting> settings;

  /// In place of any that has its name.
  void note(Setting setting);

  bool operator==(const Job&) const = default;
};

/// All that a step computes and allocates, from its start to the end of its backward.
struct Profile {
  Job job;
  std::vector<Kernel> kernels;
  /// In the order in which they were made.
  std::vector<Allocation> allocations;
  /// The first kernel of the Graph's backward.
  uint32_t backwardAt = 0;
  /// Calls that are alike share one tape.
  std::vector<Tape> tapes;
  std::vector<Replay> replays;
  /// GPUs before Ampere have no fused kernel for that, and so need far more memory.
  bool attendsInBfloat16 = false;

  /// When each kernel starts, and then when the last ends.
  std::vector<Microseconds> startTimes() const;

  bool operator==(const Profile&) const = default;
};

llvm::Error verify(const Profile& profile);

} // namespace gradplan
