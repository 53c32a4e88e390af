#include "runtime/memory/budget.h"

#include "planner/cost/units.h"
#include "planner/report/job/budget_words.h"
#include "planner/trace/engine.h"
#include "runtime/c10d/collective_tap.h"
#include "runtime/memory/cpu_meter.h"
#include "runtime/memory/device_allocator.h"
#include "runtime/memory/device_meter.h"

namespace gradplan {
namespace {

/// A trainer that makes new functions for ever must not fill the host's memory with their records.
constexpr size_t kMostRecords = 1 << 14;
/// The warning is given again only if the least budget has grown by this part.
constexpr int64_t kNotableGrowth = 20;

std::unique_ptr<Meter> makeMeter(at::TensorList weights, Meter::Listener listener) {
  const c10::Device device = weights.front().device();
  return device.is_cpu() ? makeCpuMeter(weights, std::move(listener))
                         : makeDeviceMeter(device, std::move(listener));
}

std::string uncountedInWords(c10::Device device) {
  return compose("The allocator of {0} does not count its memory, so the memory budget recomputes "
                 "every segment.",
                 device.str());
}

c10::Device deviceOf(at::TensorList weights) {
  TORCH_CHECK_VALUE(!weights.empty(), "gradplan: a memory budget needs a model with parameters");
  return weights.front().device();
}

} // namespace

Budget::Budget(const std::optional<std::string>& size, at::TensorList weights)
    : device_(deviceOf(weights)), ledger_(Ledger::create([&](Meter::Listener listener) {
        return size ? makeMeter(weights, std::move(listener)) : nullptr;
      })) {
  countCollectives();
  if (!size)
    return;
  llvm::Expected<int64_t> bytes = parseBudget(*size, [] { return 0; });
  TORCH_CHECK_VALUE(bytes, "gradplan: ", llvm::toString(bytes.takeError()));
  size_ = *bytes > 0 ? std::optional(*bytes) : std::nullopt;
  isUncounted_ = !ledger_->hasMeter();
  if (!device_.is_cpu() && !isUncounted_) {
    // Gaps matter only to a job that may fill most of the device.
    const int64_t half = room_.emplace(device_).measure(/*hasKept=*/false).automatic / 2;
    if (device_.is_cuda() && size_.value_or(kMaxBytes) > half)
      preferExpandableSegments();
  }
  updateLimits();
}

void Budget::updateLimits() {
  if (room_) {
    const bool hasKept = llvm::any_of(ledger_->latestStep(), [](const Ledger::Entry& entry) {
      return keepsActivations(entry.reason);
    });
    const auto [automatic, withoutFlush] = room_->measure(hasKept);
    ledger_->setLimits(size_.value_or(automatic), withoutFlush);
  } else if (size_ || device_.is_cpu()) {
    ledger_->setLimits(size_ ? *size_ : automaticCpuBudget(), kMaxBytes);
  }
}

std::optional<std::string> Budget::beginForward(at::TensorList inputs) {
  if (isInSegment_ || engine::currentTask())
    return std::nullopt;
  calls_.clear();
  if (records_.size() > kMostRecords)
    records_.clear();
  inputShapes_ = shapesOf(inputs);
  std::optional<std::string> warning = nextWarning();
  updateLimits();
  return warning ? "gradplan: " + *warning : warning;
}

std::optional<std::string> Budget::nextWarning() {
  if (isUncounted_)
    return std::exchange(hasWarned_, true) ? std::nullopt
                                           : std::optional(uncountedInWords(device_));
  const std::optional<int64_t> least = ledger_->leastBudget();
  if (!least || *least <= leastReported_ + (leastReported_ / kNotableGrowth))
    return std::nullopt;
  leastReported_ = *least;
  return unmetBudgetInWords(bytes(), *least, !records_.empty());
}

bool Budget::admitsSegment() const {
  return !isInSegment_ && c10::GradMode::is_enabled() && !engine::currentTask();
}

std::vector<std::pair<std::string, CheckpointReason>> Budget::choices() const {
  std::vector<std::pair<std::string, CheckpointReason>> all;
  for (const Ledger::Entry& entry : ledger_->latestStep())
    all.emplace_back(entry.name.empty() ? compose("checkpoint.{0}", all.size()) : entry.name,
                     entry.reason);
  all.insert(all.end(), leftAlone_.begin(), leftAlone_.end());
  return all;
}

std::string Budget::explain() const {
  const std::vector<NamedChoice> all = choices();
  std::string text = (isUncounted_ ? uncountedInWords(device_) : budgetInWords(bytes(), all)) +
                     " In the latest step:\n";
  if (const std::optional<int64_t> least = ledger_->leastBudget())
    text += "  " + unmetBudgetInWords(bytes(), *least, !records_.empty()) + '\n';
  for (const auto& [reason, names] : groupByReason(all)) {
    text += "  " + describe(reason).str() + '\n';
    for (const std::string& name : names)
      text += "    " + printable(name) + '\n';
  }
  return text;
}

std::shared_ptr<SegmentRecord> Budget::recordFor(int64_t key) {
  std::shared_ptr<SegmentRecord>& record = records_[{key, calls_[key]++}];
  if (!record)
    record = std::make_shared<SegmentRecord>();
  return record;
}

} // namespace gradplan
