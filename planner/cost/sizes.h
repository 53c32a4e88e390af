#pragma once

#include "planner/ir/error.h"

#include <optional>

namespace gradplan {

/// Its spelling, and how many of the base unit it holds.
using Unit = std::pair<llvm::StringRef, double>;

/// In bytes in a millisecond.
inline constexpr std::array kRateUnits{Unit{"TB/s", 1e9}, Unit{"GB/s", 1e6}, Unit{"MB/s", 1e3},
                                       Unit{"Gb/s", 1e6 / 8}, Unit{"Mb/s", 1e3 / 8}};

/// A positive number and one of the units, as a whole number of the base unit.
std::optional<int64_t> parseAmount(llvm::StringRef text, llvm::ArrayRef<Unit> units, double most);

/// A positive number and a unit, in any case. `G` and `GB` are powers of 1000, and `Gi` and `GiB`
/// powers of 1024.
std::optional<int64_t> parseSize(llvm::StringRef text);

/// A memory budget as it was written. With neither member, it is "auto".
struct BudgetSize {
  std::optional<int64_t> bytes;
  /// Of the device's memory, from a percentage.
  std::optional<double> share;

  /// Empty for "auto".
  std::optional<int64_t> on(int64_t deviceBytes) const;
};

/// A size, a number of bytes, a percentage or `auto`.
llvm::Expected<BudgetSize> parseBudget(llvm::StringRef text);

/// For a command line, where a small number such as 72 has lost its unit.
llvm::Expected<BudgetSize> parseTypedBudget(llvm::StringRef text);

} // namespace gradplan
