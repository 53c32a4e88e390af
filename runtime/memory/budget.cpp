#include "runtime/memory/budget.h"

#include "planner/cost/devices.h"
#include "planner/report/job/budget_words.h"
#include "planner/trace/engine.h"
#include "runtime/memory/meters.h"

namespace gradplan {
namespace {

/// Memory that outlives a step changes the least budget if it grows by this part of that.
constexpr int64_t kNotableGrowth = 20;

std::string uncountedInWords(c10::Device device) {
  return compose("The allocator of {0} does not count its memory, so the memory budget recomputes "
                 "every segment.",
                 device.str());
}

c10::Device deviceOf(const NamedWeights& parameters) {
  TORCH_CHECK_VALUE(!parameters.empty(), "gradplan: a memory budget needs a model with parameters");
  return parameters.front().second.device();
}

} // namespace

Budget::Budget(const std::optional<std::string>& size, const NamedWeights& parameters,
               const NamedWeights& buffers, bool standsForCpu, bool chunksLoss)
    : context_{deviceOf(parameters)} {
  const c10::Device device = context_.device;
  context_.prices =
      llvm::cantFail(parseDevice(device.is_cpu() || standsForCpu ? "cpu" : kUsualDevice));
  if (size) {
    llvm::Expected<BudgetSize> parsed = parseBudget(*size);
    TORCH_CHECK_VALUE(parsed, "gradplan: ", llvm::toString(parsed.takeError()));
    size_ = *parsed;
  }
  std::vector<at::Tensor> weights;
  llvm::append_range(weights, llvm::make_second_range(parameters));
  llvm::append_range(weights, llvm::make_second_range(buffers));
  context_.tracker = size ? trackMemory(weights) : std::make_shared<MemoryTracker>();
  isUncounted_ = size && !context_.tracker->hasMeter();
  setWeights(parameters, buffers);
  if (context_.tracker->hasMeter()) {
    clock_ = std::make_shared<ReplayClock>(device);
    context_.tracker->timeReplay = std::bind_front(&ReplayClock::run, clock_);
  }
  SegmentScope::prepare();
  if (size || chunksLoss)
    loss_ = std::make_shared<LossChunker>(parameters.front().second, context_.tracker);
  if (size_ && !device.is_cpu() && !isUncounted_) {
    // Gaps matter only to a job that may fill most of the device.
    const DeviceRoom::Reading room = room_.emplace(device).measure(/*hasKept=*/false);
    if (device.is_cuda() && size_->on(room.total).value_or(kMaxBytes) > room.automatic / 2)
      preferExpandableSegments();
  }
  updateLimits();
}

void Budget::setWeights(const NamedWeights& parameters, const NamedWeights& buffers) {
  context_.weights = std::make_shared<WeightIndex>(WeightIndex().with(parameters, false));
  addBuffers(buffers);
  trainable_.clear();
  weightBytes_ = trainableBytes_ = 0;
  for (const at::Tensor& parameter : llvm::make_second_range(parameters)) {
    const int64_t bytes = parameter.numel() * parameter.element_size();
    weightBytes_ += bytes;
    if (parameter.requires_grad()) {
      trainableBytes_ += bytes;
      trainable_.emplace_back(parameter.getIntrusivePtr());
    }
  }
}

void Budget::addBuffers(const NamedWeights& buffers) {
  context_.weights = std::make_shared<WeightIndex>(context_.weights->with(buffers, true));
}

void Budget::updateLimits() {
  MemoryTracker& tracker = *context_.tracker;
  const BudgetSize size = size_.value_or(BudgetSize());
  if (room_) {
    const bool hasKept = llvm::any_of(tracker.latestStep(), [](const NamedChoice& choice) {
      return choice.reason <= CheckpointReason::Partly;
    });
    const auto [automatic, withoutFlush, total] = room_->measure(hasKept);
    tracker.setLimits(size.on(total).value_or(automatic), withoutFlush);
  } else if (context_.device.is_cpu()) {
    // The other half is for all that is no tensor, and for the host's other programs.
    const int64_t total = cpuMemoryOfRank();
    tracker.setLimits(size.on(total).value_or(total / 2), kMaxBytes);
  } else {
    tracker.setLimits(size.bytes.value_or(kMaxBytes), kMaxBytes);
  }
}

std::optional<std::string> Budget::beginForward() {
  if (SegmentScope::isInSegment() || engine::currentTask())
    return std::nullopt;
  const MemoryParts now = partsNow();
  std::optional<std::string> warning = nextWarning(now);
  hasWarned_ |= warning.has_value();
  atForward_ = now;
  updateLimits();
  if (loss_)
    loss_->beginForward(context_.weights);
  return warning ? "gradplan: " + *warning : warning;
}

void Budget::remove() {
  if (loss_)
    loss_->remove();
}

// cuDNN's search takes what memory it finds, once for each shape. Only a peak that repeats counts.
std::optional<MemoryReading> Budget::read() {
  if (!context_.tracker->hasMeter())
    return std::nullopt;
  MemoryReading reading = context_.tracker->read();
  if (context_.device.is_cuda() && at::globalContext().benchmarkCuDNN() &&
      reading.unavoidable > reading.budget)
    reading.unavoidable =
        std::min(reading.unavoidable, std::exchange(lastUnavoidable_, reading.unavoidable));
  return reading;
}

// There is only one warning, so its figure should last. When an optimizer has just made its state,
// the warning waits for the next step, which is the first to hold that beside its activations.
std::optional<std::string> Budget::nextWarning(const MemoryParts& now) {
  if (isUncounted_)
    return hasWarned_ ? std::nullopt : std::optional(uncountedInWords(context_.device));
  const std::optional<int64_t> least = context_.tracker->leastBudget();
  if (!least)
    return std::nullopt;
  if (std::exchange(least_, *least) != *least)
    atLeast_ = partsOfPeak(*least);
  if (hasWarned_)
    return std::nullopt;
  const int64_t steps = context_.tracker->totals().steps;
  const bool hasGrown = now.optimizer - atForward_.optimizer > *least / kNotableGrowth;
  if (hasGrown && !quietStep_) {
    quietStep_ = steps;
    return std::nullopt;
  }
  if (steps > 0 && quietStep_ == steps)
    return std::nullopt;
  const bool mayBeAccumulating = now.gradients > 0 && now.optimizer < now.gradients;
  return unmetInWords(*least) +
         (mayBeAccumulating ? " If an optimizer has yet to step, its state will add to that." : "");
}

// Whatever else outlives a step counts as the optimizer's.
MemoryParts Budget::partsNow() const {
  MemoryParts parts{.weights = weightBytes_};
  for (const auto& weak : trainable_) {
    const at::Tensor parameter(weak.lock());
    if (parameter.defined() && parameter.mutable_grad().defined())
      parts.gradients += parameter.numel() * parameter.element_size();
  }
  parts.optimizer = std::max<int64_t>(context_.tracker->status().level - parts.total(), 0);
  return parts;
}

MemoryParts Budget::partsOfPeak(int64_t peak) const {
  MemoryParts parts = atForward_;
  if (peak > context_.tracker->status().lossLevel || context_.tracker->latestStep().empty()) {
    parts.gradients = 0;
    parts.gradients = std::clamp<int64_t>(peak - parts.total(), 0, trainableBytes_);
    parts.temporaries = peak - parts.total();
  } else {
    parts.activations = peak - parts.total();
  }
  return parts.weights > 0 && std::min(parts.temporaries, parts.activations) >= 0 ? parts
                                                                                  : MemoryParts();
}

std::string Budget::unmetInWords(int64_t least) const {
  return unmetBudgetInWords(bytes(), least, !context_.tracker->latestStep().empty(),
                            least == least_ ? atLeast_ : partsOfPeak(least));
}

std::vector<NamedChoice> Budget::choices() const {
  std::vector<NamedChoice> all = context_.tracker->latestStep();
  for (size_t i = 0; i < all.size(); ++i)
    all[i].name = all[i].name.empty() ? compose("checkpoint.{0}", i) : all[i].name;
  for (const auto& [name, reason] : leftAlone_)
    all.push_back({name, reason});
  return all;
}

std::string Budget::explain() const {
  const std::vector<NamedChoice> all = choices();
  std::string text =
      (isUncounted_ ? uncountedInWords(context_.device) : budgetInWords(bytes(), all)) +
      " In the latest step:\n";
  if (const std::optional<int64_t> least = context_.tracker->leastBudget())
    text += "  " + unmetInWords(*least) + '\n';
  if (const std::string why = loss_ ? loss_->whyInChunks() : ""; !why.empty())
    text += "  the cross-entropy runs in chunks, " + why + '\n';
  for (const auto& [words, names] : groupChoices(all)) {
    text += "  " + words + '\n';
    for (const std::string& name : names)
      text += "    " + printable(name) + '\n';
  }
  return text;
}

void Budget::addTo(RunRecord& run) const {
  const MemoryTracker::Totals totals = context_.tracker->totals();
  BudgetRecord& record = run.budget.emplace();
  record.steps = totals.steps;
  record.choices = choices();
  if (!isUncounted_)
    record.use = {bytes(), totals.peak, !totals.hasExceededBudget};
  if (const std::optional<double> scale = clock_ ? clock_->scale() : std::nullopt) {
    const auto inOneStep = [&](Microseconds estimate) -> Microseconds {
      return std::llround(*scale * static_cast<double>(estimate) /
                          static_cast<double>(totals.steps));
    };
    record.times = {inOneStep(totals.replayed), inOneStep(totals.ifNothingKept - totals.replayed)};
  }
  if (const std::string why = loss_ ? loss_->whyInChunks() : ""; !why.empty()) {
    run.savings.insert(run.savings.begin(), {Saving::ChunkedLoss, spell(LateReason::NoRoom),
                                             compose("The loss ran in chunks, {0}.", why)});
  }
}

} // namespace gradplan
