#pragma once

#include "planner/ir/spelling.h"

#include <llvm/ADT/ArrayRef.h>
#include <llvm/ADT/SmallVector.h>
#include <llvm/Support/Error.h>

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace gradplan {

/// A position in the parameter list of a Graph or Schedule.
using ParameterId = uint32_t;
using ParameterIds = std::vector<ParameterId>;

/// Every time in the IR counts from the start of the outermost backward pass.
using Microseconds = int64_t;
/// About 12 days, which leaves room to add times up.
inline constexpr Microseconds kMaxTime = Microseconds{1} << 40;

/// A terabyte, for the same reason.
inline constexpr int64_t kMaxSegmentBytes = int64_t{1} << 40;

/// The type of a parameter's gradient. `Opaque` has none that can be averaged: packed 4-bit
/// weights, for one.
enum class DType : uint8_t { F16, BF16, F32, F64, C32, C64, C128, Opaque };

template <>
inline constexpr std::array kSpelling<DType>{"f16", "bf16", "f32",  "f64",
                                             "c32", "c64",  "c128", "opaque"};

constexpr int64_t elementBytes(DType dtype) {
  constexpr std::array kBytes{2, 2, 4, 8, 4, 8, 16, 1}; // In the order of `DType`.
  return kBytes.at(static_cast<size_t>(dtype));
}

struct Parameter {
  std::string name;
  DType dtype = DType::F32;
  llvm::SmallVector<int64_t, 4> shape;
  /// Devices are numbered in order of first use, so that every rank has the same numbers.
  uint32_t device = 0;
  bool frozen = false;
  /// Its names in other modules that hold the same tensor.
  std::vector<std::string> aliases;
  /// Where the model first uses it, such as `model.py:12`, if the front end knows.
  std::string source;

  int64_t elements() const;
  int64_t bytes() const { return elements() * elementBytes(dtype); }
  /// Such as `f32[16,4]`.
  std::string type() const;
  /// Gradients can share a buffer only within one lane.
  std::pair<uint32_t, DType> lane() const { return {device, dtype}; }

  bool operator==(const Parameter&) const = default;
};

int64_t bytesOfAll(llvm::ArrayRef<Parameter> parameters, llvm::ArrayRef<ParameterId> ids);

llvm::Error verify(llvm::ArrayRef<Parameter> parameters);

/// Says where two models first differ in name, type or device, calling them by the given labels.
std::optional<std::string> firstDifference(llvm::ArrayRef<Parameter> left,
                                           llvm::StringRef leftLabel,
                                           llvm::ArrayRef<Parameter> right,
                                           llvm::StringRef rightLabel);

} // namespace gradplan
