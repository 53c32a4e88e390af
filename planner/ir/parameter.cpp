#include "planner/ir/parameter.h"

#include "planner/ir/error.h"

#include <llvm/ADT/DenseSet.h>
#include <llvm/Support/MathExtras.h>

#include <functional>
#include <numeric>

namespace gradplan {
namespace {

/// A petabyte: far above any model, and low enough that sums of sizes cannot overflow.
constexpr uint64_t kMaxModelBytes = uint64_t{1} << 50;

std::string describe(llvm::ArrayRef<Parameter> parameters, size_t index) {
  if (index >= parameters.size())
    return "missing";
  const Parameter& parameter = parameters[index];
  const std::string device = parameter.device ? compose(" on device {0}", parameter.device) : "";
  return compose("'{0}' {1}{2}", printable(parameter.name), parameter.type(), device);
}

} // namespace

int64_t Parameter::elements() const {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

std::string Parameter::type() const {
  return compose("{0}[{1:$[,]}]", spell(dtype), llvm::make_range(shape.begin(), shape.end()));
}

int64_t bytesOfAll(llvm::ArrayRef<Parameter> parameters, llvm::ArrayRef<ParameterId> ids) {
  int64_t total = 0;
  for (const ParameterId id : ids)
    total += parameters[id].bytes();
  return total;
}

llvm::Error verify(llvm::ArrayRef<Parameter> parameters) {
  llvm::DenseSet<llvm::StringRef> names(parameters.size());
  uint64_t totalBytes = 0;
  for (const Parameter& parameter : parameters) {
    if (!names.insert(parameter.name).second)
      return makeError("parameter '{0}' is declared twice", parameter.name);
    if (parameter.dtype == DType::Opaque && !parameter.frozen)
      return makeError("parameter '{0}' is opaque, so it must be frozen", parameter.name);

    uint64_t bytes = elementBytes(parameter.dtype);
    for (const int64_t extent : parameter.shape) {
      if (extent < 0)
        return makeError("parameter '{0}' has a negative extent", parameter.name);
      bytes = llvm::SaturatingMultiply<uint64_t>(bytes, std::max<int64_t>(extent, 1));
    }
    totalBytes = llvm::SaturatingAdd(totalBytes, bytes);
    if (totalBytes > kMaxModelBytes)
      return makeError("parameter '{0}' takes the model past 2^50 bytes", parameter.name);
  }
  return llvm::Error::success();
}

std::optional<std::string> firstDifference(llvm::ArrayRef<Parameter> left,
                                           llvm::StringRef leftLabel,
                                           llvm::ArrayRef<Parameter> right,
                                           llvm::StringRef rightLabel) {
  for (size_t i = 0; i < std::max(left.size(), right.size()); ++i) {
    const std::string inLeft = describe(left, i);
    const std::string inRight = describe(right, i);
    if (inLeft != inRight)
      return compose("parameter {0} is {1} in {2}, but {3} in {4}", i, inLeft, leftLabel, inRight,
                     rightLabel);
  }
  return std::nullopt;
}

} // namespace gradplan
