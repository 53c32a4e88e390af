#include "planner/ir/text/profile_text.h"

namespace gradplan {
namespace {

void mapDevice(Line line, Device& device) {
  const auto positive = [&](llvm::StringRef key, int64_t& value, int64_t limit) {
    line.field(key, value, limit);
    line.require(value > 0, "a device needs more than {0}=0", key);
  };
  std::string kind = device.isCpu ? "cpu" : "gpu";
  line.word(kind, "cpu or gpu");
  line.require(kind == "cpu" || kind == "gpu", "'{0}' is not cpu or gpu", kind);
  device.isCpu = kind == "cpu";
  line.word(device.name, "a name").optional("memory", device.memory, kMaxBytes);
  positive("bandwidth", device.bandwidth, kMaxBytes);
  positive("peer", device.peerBandwidth, kMaxBandwidth);
  positive("launch", device.launch, kMaxCount);
  for (auto [word, rate] : llvm::zip(kSpelling<Arithmetic>, device.rates))
    positive(word, rate, INT64_MAX);
}

void mapTraining(Line line, Training& training) {
  bool lacksWrapper = !training.hasWrapper;
  std::string trainer = spell(training.trainer).str();
  line.word(training.optimizer, "an optimizer").flag("views", training.gradientViews);
  line.optional("micro-batches", training.microBatches, kMaxCount, 1);
  line.flag("no-wrapper", lacksWrapper).optional("trainer", trainer, spell(Trainer::None));
  training.hasWrapper = !lacksWrapper;
  training.trainer = fromSpelling<Trainer>(trainer).value_or(Trainer::None);
  line.require(spell(training.trainer) == trainer, "'{0}' is not a trainer", trainer);
  if (line.hasWord(training.ddpSetting.has_value()))
    line.word(present(training.ddpSetting), "a setting of DDP");
  else
    training.ddpSetting.reset();
  line.require(training.microBatches > 0, "a step needs at least one micro-batch");
}

void mapSetting(Line line, Setting& setting) {
  line.word(setting.name, "a name").word(setting.value, "a value");
  line.flag("default", setting.isDefault);
}

/// Its sizes go on the line itself, and the rest in the body, before the records of `mapOthers`.
void mapJob(Line line, llvm::StringRef keyword, Job& job,
            llvm::function_ref<void(Body&)> mapOthers) {
  line.field("weights", job.weights, kMaxBytes).optional("samples", job.batch.samples, kMaxBytes);
  line.optional("tokens", job.batch.tokens, kMaxBytes);
  bool hasDevice = !line.isReading();
  line.body([&](Body& body) {
    if (const std::optional<Line> device = body.once("device", hasDevice))
      mapDevice(*device, job.device);
    if (const std::optional<Line> training = body.line("training"))
      mapTraining(*training, job.training);
    body.each("setting", job.settings, mapSetting);
    mapOthers(body);
  });
  line.require(hasDevice, "'{0}' needs a 'device'", keyword);
}

/// Each kernel that follows gets a copy, so a long name would make a small file take much memory.
void mapModule(Line line, std::string& name) {
  constexpr size_t kLongestName = 1024;
  line.word(name, "a name");
  line.require(name.size() <= kLongestName, "a module's name may have {0} bytes", kLongestName);
}

void mapKernel(Line line, Kernel& kernel) {
  line.word(kernel.site.stage, "a stage").word(kernel.site.name, "an operator");
  if (line.hasWord(kernel.arithmetic != Arithmetic::Half))
    line.word(kernel.arithmetic, "a kind of arithmetic");
  line.field("duration", kernel.duration, kMaxTime).optional("bytes", kernel.bytes, INT64_MAX);
  line.optional("flops", kernel.flops, INT64_MAX);
}

void mapAllocation(Line line, Allocation& allocation) {
  const auto mapLater = [&](llvm::StringRef key, std::optional<uint32_t>& moment) {
    auto kernels = moment ? std::optional(*moment - allocation.madeAt) : std::nullopt;
    line.optional(key, kernels);
    moment = kernels ? std::optional(allocation.madeAt + *kernels) : std::nullopt;
  };
  line.field("bytes", allocation.bytes, kMaxBytes);
  mapLater("lasts", allocation.freedAt);
  mapLater("gradient-after", allocation.gradientAt);
}

// An allocation stands before the kernel that makes it, and a module before its run of kernels.
void printKernels(Body& body, Profile& profile, std::string& module) {
  auto allocation = profile.allocations.begin();
  for (size_t now = 0; now <= profile.kernels.size(); ++now) {
    for (; allocation != profile.allocations.end() && allocation->madeAt == now; ++allocation)
      mapAllocation(body.add("allocate"), *allocation);
    if (now == profile.kernels.size())
      break;
    Kernel& kernel = profile.kernels[now];
    if (std::exchange(module, kernel.site.module) != kernel.site.module)
      mapModule(body.add("module"), module);
    mapKernel(body.add("kernel"), kernel);
  }
}

void readKernels(Body& body, Profile& profile, std::string& module) {
  const uint32_t now = profile.kernels.size();
  if (const std::optional<Line> line = body.line("allocate"))
    mapAllocation(*line, profile.allocations.emplace_back(Allocation{.madeAt = now}));
  if (const std::optional<Line> line = body.line("module"))
    mapModule(*line, module);
  if (const std::optional<Line> line = body.line("kernel"))
    mapKernel(*line, profile.kernels.emplace_back(Kernel{.site = {.module = module}}));
}

void mapOperator(Line line, Tape::Operator& op) {
  std::vector inputs(op.inputs.begin(), op.inputs.end());
  line.word(op.name, "a name").field("time", op.time, kMaxTime).optional("reads", inputs);
  op.inputs.assign(inputs.begin(), inputs.end());
}

void mapValue(Line line, Tape::Value& value) {
  line.flag("saved", value.isSaved).optional("bytes", value.bytes, kMaxBytes);
}

// A value stands after the operator that makes it.
void printOperators(Body& body, Tape& tape) {
  size_t printed = 0;
  const auto printBefore = [&](size_t end) {
    for (; printed < end; ++printed)
      mapOperator(body.add("operator"), tape.operators[printed]);
  };
  for (Tape::Value& value : tape.values) {
    printBefore(value.producer ? *value.producer + 1 : 0);
    mapValue(body.add(value.producer ? "result" : "input"), value);
  }
  printBefore(tape.operators.size());
}

void readOperators(Body& body, Tape& tape) {
  const uint32_t count = tape.operators.size();
  body.each("operator", tape.operators, mapOperator);
  body.each("input", tape.values, mapValue);
  if (const std::optional<Line> line = count > 0 ? body.line("result") : std::nullopt)
    mapValue(*line, tape.values.emplace_back(Tape::Value{.producer = count - 1}));
}

void mapTape(Line line, Tape& tape) {
  line.flag("can-rerun", tape.canRerun).optional("obstacle-bytes", tape.obstacleBytes, kMaxBytes);
  line.body([&](Body& body) {
    body.each("obstacle", tape.obstacles, mapModule);
    (body.isReading() ? readOperators : printOperators)(body, tape);
  });
}

void mapReplay(Line line, Replay& replay) {
  mapModule(line, replay.module);
  line.field("tape", replay.tape).field("recorded-at", replay.recordedAt);
  line.field("at", replay.replayedAt);
}

void mapSample(Line line, MemorySample& sample) {
  line.word(sample.site.stage, "a stage").word(sample.site.name, "an operator");
  line.field("at", sample.at, kMaxTime).optional("gradients", sample.gradients, kMaxBytes);
  line.optional("activations", sample.activations, kMaxBytes);
  line.optional("temporaries", sample.temporaries, kMaxBytes);
  line.optional("module", sample.site.module);
}

void mapChange(Line line, Change& change) {
  line.word(change.kind, "a change").optional("count", change.count);
  line.optional("micro-batches", change.microBatches);
}

void mapRemedy(Line line, Remedy& remedy) {
  line.field("peak", remedy.peak, kMaxBytes).field("time-percent", remedy.timePercent);
  line.body([&](Body& body) { body.each("change", remedy.changes, mapChange); });
  line.require(!remedy.changes.empty(), "'advice' needs a 'change'");
}

} // namespace

void mapProfile(Line line, Profile& profile) {
  line.field("backward-at", profile.backwardAt);
  line.flag("bfloat16-attention", profile.attendsInBfloat16);
  std::string module;
  mapJob(line, "profile", profile.job, [&](Body& body) {
    (body.isReading() ? readKernels : printKernels)(body, profile, module);
    body.each("tape", profile.tapes, mapTape);
    body.each("replay", profile.replays, mapReplay);
  });
}

void mapMemoryUse(Line line, MemoryUse& memory) {
  line.field("backward-at", memory.backwardAt, kMaxTime);
  line.flag("chunked-loss", memory.hasChunkedLoss);
  mapJob(line, "memory", memory.job, [&](Body& body) {
    body.each("use", memory.samples, mapSample);
    body.each("advice", memory.remedies, mapRemedy);
  });
}

} // namespace gradplan
