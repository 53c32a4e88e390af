#pragma once

#include "planner/ir/device.h"
#include "planner/ir/error.h"

#include <llvm/ADT/ArrayRef.h>
#include <llvm/ADT/StringExtras.h>

#include <cmath>
#include <optional>

namespace gradplan {

/// Its spelling, and how many of the base unit it holds.
using Unit = std::pair<llvm::StringRef, double>;

/// In bytes, and in bytes in a millisecond.
inline constexpr std::array kSizeUnits{
    Unit{"TiB", 0x1p40}, Unit{"GiB", 0x1p30}, Unit{"MiB", 0x1p20}, Unit{"TB", 1e12},
    Unit{"GB", 1e9},     Unit{"MB", 1e6},     Unit{"KiB", 0x1p10}, Unit{"kB", 1e3}};
inline constexpr std::array kRateUnits{Unit{"TB/s", 1e9}, Unit{"GB/s", 1e6}, Unit{"MB/s", 1e3},
                                       Unit{"Gb/s", 1e6 / 8}, Unit{"Mb/s", 1e3 / 8}};

/// A positive number and one of the units, as a whole number of the base unit.
inline std::optional<int64_t> parseAmount(llvm::StringRef text, llvm::ArrayRef<Unit> units,
                                          double most) {
  for (const auto& [unit, factor] : units) {
    double value = 0;
    if (llvm::StringRef number = text.trim(); number.consume_back(unit) &&
                                              llvm::to_float(number.trim(), value) && value > 0 &&
                                              value * factor <= most)
      return std::llround(std::ceil(value * factor));
  }
  return std::nullopt;
}

/// A number of bytes, a size such as `72GiB`, or `auto` for what `automatic` gives.
inline llvm::Expected<int64_t> parseBudget(llvm::StringRef text,
                                           llvm::function_ref<int64_t()> automatic) {
  if (text == "auto")
    return automatic();
  if (int64_t bytes = 0; llvm::to_integer(text, bytes, 10) && bytes > 0)
    return std::min(bytes, kMaxBytes);
  if (const std::optional<int64_t> bytes = parseAmount(text, kSizeUnits, kMaxBytes))
    return *bytes;
  return makeError("'{0}' is not a memory budget; give a positive number of bytes, a size such as "
                   "72GiB, or auto",
                   text);
}

} // namespace gradplan
