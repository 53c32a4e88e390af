#include "planner/cost/sizes.h"

#include "planner/ir/device.h"

#include <llvm/ADT/StringExtras.h>

#include <cmath>

namespace gradplan {
namespace {

/// Above any card's size in MiB, which is what nvidia-smi shows.
constexpr double kLeastTypedBytes = 1e6;

std::optional<double> positiveNumber(llvm::StringRef text) {
  text = text.trim();
  double value = 0;
  const bool isDecimal = text.find_first_not_of("0123456789.eE+-") == llvm::StringRef::npos;
  return isDecimal && llvm::to_float(text, value) && value > 0 && std::isfinite(value)
             ? std::optional(value)
             : std::nullopt;
}

int64_t wholeBytes(double bytes) {
  return std::llround(std::clamp(bytes, 1.0, double{kMaxBytes}));
}

} // namespace

std::optional<int64_t> parseAmount(llvm::StringRef text, llvm::ArrayRef<Unit> units, double most) {
  for (const auto& [unit, factor] : units) {
    llvm::StringRef number = text.trim();
    double value = 0;
    if (number.consume_back(unit) && llvm::to_float(number.trim(), value) && value > 0 &&
        value * factor <= most)
      return std::llround(std::ceil(value * factor));
  }
  return std::nullopt;
}

std::optional<int64_t> parseSize(llvm::StringRef text) {
  const std::string lower = text.trim().lower();
  llvm::StringRef rest = lower;
  const bool namesBytes = rest.consume_back("b");
  const bool isBinary = rest.consume_back("i");
  const size_t prefix = llvm::StringRef("kmgt").find(rest.empty() ? ' ' : rest.back());
  const size_t power = prefix == llvm::StringRef::npos ? 0 : prefix + 1;
  const std::optional<double> number = positiveNumber(rest.drop_back(power > 0 ? 1 : 0));
  if (!number || (power == 0 && (isBinary || !namesBytes)))
    return std::nullopt;
  return wholeBytes(*number * std::pow(isBinary ? 1024 : 1000, power));
}

std::optional<int64_t> BudgetSize::on(int64_t deviceBytes) const {
  return share ? wholeBytes(*share * static_cast<double>(deviceBytes)) : bytes;
}

llvm::Expected<BudgetSize> parseBudget(llvm::StringRef text) {
  llvm::StringRef rest = text.trim();
  if (rest.equals_insensitive("auto"))
    return BudgetSize();
  if (const std::optional<int64_t> bytes = parseSize(rest))
    return BudgetSize{.bytes = bytes};
  const bool isPercentage = rest.consume_back("%");
  const std::optional<double> number = positiveNumber(rest);
  if (number && isPercentage && *number <= 100)
    return BudgetSize{.share = *number / 100};
  if (number && !isPercentage && *number >= 1)
    return BudgetSize{.bytes = wholeBytes(*number)};
  return makeError("'{0}' is not a memory budget; give a size such as 72GiB, a share of the device "
                   "such as 80%, or auto",
                   text);
}

llvm::Expected<BudgetSize> parseTypedBudget(llvm::StringRef text) {
  const std::optional<double> number = positiveNumber(text);
  if (!number || *number >= kLeastTypedBytes)
    return parseBudget(text);
  if (*number < 1)
    return makeError("{0} of what? Add a unit, as in {0}GiB, or give a share such as 80%",
                     text.trim());
  return makeError("{0} of what? Add a unit, as in {0}{1}, or {0}B if you mean bytes", text.trim(),
                   *number < 1000 ? "GiB" : "MiB");
}

} // namespace gradplan
