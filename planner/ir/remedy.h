#pragma once

#include "planner/ir/training.h"

#include <llvm/ADT/ArrayRef.h>

#include <string>
#include <vector>

namespace gradplan {

/// Those that make a job fit come first, from the cheapest. The ones before `DoubleQuant`
/// leave its results as they are, within rounding.
enum class ChangeKind : uint8_t {
  Budget,
  GradientViews,
  FusedOptimizer,
  Checkpoints,
  SmallerBatch,
  FusedLoss,
  MoreRanks,
  DoubleQuant,
  NoUpcast,
  FusedAttention,
  Float16Autocast,
  EightBitOptimizer,
  HalfWeights,
  Float16Weights,
  Adapters,
  Quantize,
  ShorterSamples,
  SpareBudget,
  LargerBatch
};

/// How a kind of change is written. In each pattern, {0} is its count and {1} its micro-batches.
struct Wording {
  /// In files and in JSON.
  const char* name;
  /// For `gradplan plan`.
  const char* options;
  const char* action;
  /// The arguments of transformers' Trainer, and those that only TRL has.
  const char* ofTrainer = "";
  const char* ofTrl = "";
};

/// One for each `ChangeKind`, in order.
inline constexpr auto kWordings = std::to_array<Wording>({
    {"budget-to-fit", "--memory-budget auto", "launch it under a memory budget"},
    {"gradient-views", "--gradient-views", "keep the gradients in their buckets"},
    {"adamw-fused", "--optimizer adamw-fused", "use fused AdamW", "optim=adamw_torch_fused"},
    {"checkpoints", "--checkpointing non-reentrant", "turn on gradient checkpointing",
     "gradient_checkpointing=True"},
    {"smaller-batch", "--batch-size {0} --grad-accum {1}", "use a batch of {0}",
     "per_device_train_batch_size={0} gradient_accumulation_steps={1}"},
    {"chunked-loss", "--loss fused", "fuse the head with the loss, as Liger does",
     "use_liger_kernel=True"},
    {"shard-optimizer", "--ranks {0}", "shard the optimizer over {0} ranks"},
    {"double-quant", "--double-quant", "use double quantization", "", "use_bnb_nested_quant=True"},
    {"no-upcast", "--no-upcast", "leave out prepare_model_for_kbit_training"},
    {"fused-attention", "--attention sdpa", "use torch's fused attention", "",
     "attn_implementation=sdpa"},
    {"float16-autocast", "--autocast float16", "autocast to float16", "bf16=False fp16=True"},
    {"adamw-8bit", "--optimizer adamw-8bit", "use 8-bit AdamW", "optim=adamw_bnb_8bit"},
    {"half-weights", "--dtype bfloat16", "load the weights in bfloat16", "", "dtype=bfloat16"},
    {"float16-weights", "--dtype float16 --autocast float16", "load and run the base in float16",
     "bf16=False fp16=True", "dtype=float16"},
    // peft refuses TRL's default dropout on a model's fused experts.
    {"adapters", "--lora-rank {0} --lora-targets all-linear --lora-dropout 0",
     "train only LoRA adapters", "",
     "use_peft=True lora_r={0} lora_target_modules=all-linear lora_dropout=0"},
    {"quantize", "--quantize nf4", "quantize the base to nf4", "",
     "load_in_4bit=True load_in_8bit=False"},
    {"shorter-samples", "--seq-len {0}", "cut the samples to {0} tokens", "", "max_length={0}"},
    {"memory-budget", "--memory-budget auto", "launch it under a memory budget, to recompute less"},
    {"larger-batch", "--batch-size {0} --grad-accum {1}", "use a batch of {0}",
     "per_device_train_batch_size={0} gradient_accumulation_steps={1}"},
});
static_assert(kWordings.size() == static_cast<size_t>(ChangeKind::LargerBatch) + 1);

template <>
inline constexpr auto kSpelling<ChangeKind> =
    std::apply([](auto... wording) { return std::array{wording.name...}; }, kWordings);

/// One setting of a job that a user could change.
struct Change {
  ChangeKind kind = ChangeKind::Budget;
  /// The new batch, length, number of ranks or rank of the adapters.
  int64_t count = 0;
  /// With a new batch, how many make a step.
  int64_t microBatches = 0;

  /// One of its kind's patterns, with its numbers filled in.
  std::string inWords(const char* Wording::* pattern) const;

  bool operator==(const Change&) const = default;
};

/// Changes with which a job has been planned, and fits.
struct Remedy {
  /// In the order of their kinds.
  std::vector<Change> changes;
  int64_t peak = 0;
  /// A rank's time for each token or sample, in hundredths of the unchanged job's.
  int64_t timePercent = 100;

  bool operator==(const Remedy&) const = default;
};

/// The words that make these changes on the command line of `gradplan plan`.
std::vector<std::string> optionsFor(llvm::ArrayRef<Change> changes);

/// As `name=value`, for those changes that the trainer has arguments for.
std::vector<std::string> trainerArguments(llvm::ArrayRef<Change> changes, Trainer trainer);

} // namespace gradplan
