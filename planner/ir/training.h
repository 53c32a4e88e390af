#pragma once

#include "planner/ir/spelling.h"

#include <array>
#include <cstdint>

namespace gradplan {

enum class Optimizer : uint8_t {
  AdamW,
  FusedAdamW,
  EightBitAdamW,
  Float32AdamW,
  Adafactor,
  Sgd,
  None
};

template <>
inline constexpr std::array kSpelling<Optimizer>{
    "adamw", "adamw-fused", "adamw-8bit", "adamw-32bit", "adafactor", "sgd", "none"};

enum class DdpSetting : uint8_t { Default, FindUnused, StaticGraph };

template <>
inline constexpr std::array kSpelling<DdpSetting>{"default", "find-unused", "static-graph"};

/// TRL's trainers are transformers' too.
enum class Trainer : uint8_t { None, Transformers, Trl };

template <>
inline constexpr std::array kSpelling<Trainer>{"none", "transformers", "trl"};

/// What the training loop does around the traced forward and backward.
struct Training {
  Optimizer optimizer = Optimizer::AdamW;
  /// How many times they run for one step of the optimizer.
  uint32_t microBatches = 1;
  /// The wrapper has `gradient_as_bucket_view=True`.
  bool gradientViews = false;
  /// What the trainer would pass to stock DDP, if that is known.
  std::optional<DdpSetting> ddpSetting;
  Trainer trainer = Trainer::None;
  /// A job on one device usually has none, and so no buckets.
  bool hasWrapper = true;

  bool operator==(const Training&) const = default;
};

} // namespace gradplan
