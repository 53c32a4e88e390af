#include "runtime/memory/budget.h"

#include "planner/cost/units.h"
#include "planner/report/job/budget_words.h"
#include "planner/trace/engine.h"
#include "runtime/c10d/collective_tap.h"
#include "runtime/memory/cpu_meter.h"
#include "runtime/memory/device_meter.h"

namespace gradplan {
namespace {

/// A trainer that makes new functions for ever must not fill the host's memory with their records.
constexpr size_t kMostRecords = 1 << 14;
/// The warning is given again only if the least budget has grown by this part.
constexpr int64_t kNotableGrowth = 20;

struct NoMeter : Meter {
  int64_t inUse() const override { return 0; }
};

std::shared_ptr<Ledger> ledgerFor(const std::optional<std::string>& size, at::TensorList weights) {
  if (!size)
    return Ledger::create(kMaxBytes, [](const auto&) { return std::make_unique<NoMeter>(); });
  const c10::Device device = weights.front().device();
  llvm::Expected<int64_t> bytes = parseBudget(*size, [&] {
    return device.is_cpu() ? automaticCpuBudget() : automaticDeviceBudget(device);
  });
  TORCH_CHECK_VALUE(bytes, "gradplan: ", llvm::toString(bytes.takeError()));
  TORCH_CHECK_VALUE(*bytes > 0, "gradplan: ", device,
                    " is too small for a memory budget of 'auto'");
  return Ledger::create(*bytes, [&](Meter::Listener listener) {
    return device.is_cpu() ? makeCpuMeter(weights, std::move(listener))
                           : makeDeviceMeter(device, std::move(listener));
  });
}

c10::Device deviceOf(at::TensorList weights) {
  TORCH_CHECK_VALUE(!weights.empty(), "gradplan: a memory budget needs a model with parameters");
  return weights.front().device();
}

} // namespace

Budget::Budget(const std::optional<std::string>& size, at::TensorList weights)
    : device_(deviceOf(weights)), isFrugal_(!size), ledger_(ledgerFor(size, weights)) {
  countCollectives();
}

std::optional<std::string> Budget::beginForward(at::TensorList inputs) {
  if (isInSegment_ || engine::currentTask())
    return std::nullopt;
  calls_.clear();
  if (records_.size() > kMostRecords)
    records_.clear();
  inputShapes_ = shapesOf(inputs);
  expect(inputSizes_, inputShapes_);

  const std::optional<int64_t> least = ledger_->leastBudget();
  if (!least || *least <= leastReported_ + (leastReported_ / kNotableGrowth))
    return std::nullopt;
  leastReported_ = *least;
  return "gradplan: " + unmetBudgetInWords(bytes(), *least, !records_.empty());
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
  std::string text = budgetInWords(bytes(), all) + " In the latest step:\n";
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

void Budget::expect(Extrapolation& sizes, const Shapes& shapes) {
  if (!sizes.isEmpty())
    ledger_->expectGrowth(sizes.bound(shapes).value_or(kMaxBytes));
  sizes.note(shapes, 1);
}

} // namespace gradplan
