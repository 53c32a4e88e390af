#include "runtime/buffers/checksum.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>

namespace gradplan {
namespace {

constexpr int64_t kColumns = 1024;
constexpr int64_t kOddFactor = 0x1e3779b97f4a7c15;
/// Small tensors are copied together, which saves kernels. These bound the memory of that copy.
constexpr size_t kGroups = 32;
constexpr size_t kSmallestGroupBytes = 64 << 10;
constexpr size_t kLargestGroupBytes = 32 << 20;

bool isReadable(const at::Tensor& tensor) {
  return tensor.defined() && tensor.layout() == at::kStrided && !tensor.is_nested() &&
         !tensor.unsafeGetTensorImpl()->is_python_dispatch() && tensor.has_storage() &&
         tensor.numel() > 0 && tensor.storage().nbytes() > 0;
}

/// Integers add up alike in any order, and so on any device.
at::Tensor asIntegers(const at::Tensor& tensor) {
  const at::Tensor plain = tensor.variable_data().resolve_conj().resolve_neg();
  const at::Tensor flat = plain.is_non_overlapping_and_dense()
                              ? plain.as_strided({plain.numel()}, {1})
                              : plain.contiguous().view(-1);
  if (flat.element_size() == 1)
    return flat.view(at::kByte);
  return flat.view(flat.element_size() == 2 ? at::kShort : at::kInt);
}

// Sums of rows and of columns show a value that has moved, and take no copy. Changed signs cancel
// in them, but not in the maxima.
at::Tensor fold(const at::Tensor& integers) {
  const int64_t rows = integers.numel() / kColumns;
  const at::Tensor table = integers.narrow(0, 0, rows * kColumns).view({rows, kColumns});
  const at::Tensor rest = integers.slice(0, rows * kColumns);
  const at::ScalarType type = integers.scalar_type();
  const at::Tensor summary =
      rows == 0
          ? rest
          : at::cat({table.sum(0, false, type), table.sum(1, false, type), table.amax(1), rest});
  const at::TensorOptions wide = integers.options().dtype(at::kLong);
  return at::arange(1, summary.numel() + 1, wide).mul_(summary).sum();
}

/// For each of the numbers, whether all ranks have the same.
std::vector<bool> agreeOn(const Channel& channel, const at::Tensor& numbers) {
  const at::Tensor onHost = numbers.cpu();
  Words words;
  // The maxima of a number and of its complement are complements only if all ranks gave the same.
  for (const int64_t number : llvm::ArrayRef(onHost.const_data_ptr<int64_t>(), onHost.numel()))
    words.insert(words.end(), {number, ~number});
  words = channel.maxOverRanks(std::move(words));
  std::vector<bool> agrees;
  for (size_t i = 0; i < words.size(); i += 2)
    agrees.push_back(words[i] == ~words[i + 1]);
  return agrees;
}

} // namespace

at::Tensor checksum(at::TensorList tensors, c10::Device device) {
  std::vector<at::Tensor> readable;
  size_t allBytes = 0;
  for (const at::Tensor& tensor : tensors) {
    if (isReadable(tensor))
      allBytes += readable.emplace_back(asIntegers(tensor)).nbytes();
  }
  const size_t groupBytes = std::clamp(allBytes / kGroups, kSmallestGroupBytes, kLargestGroupBytes);
  at::Tensor total = at::zeros({}, at::dtype(at::kLong).device(device));
  for (at::TensorList left = readable; !left.empty();) {
    size_t count = 1;
    for (size_t bytes = left.front().nbytes(); count < left.size(); ++count) {
      bytes += left[count].nbytes();
      if (bytes > groupBytes || !left[count].options().type_equal(left.front().options()) ||
          left[count].device() != left.front().device())
        break;
    }
    const at::Tensor group = count == 1 ? left.front() : at::cat(left.slice(0, count));
    total.mul_(kOddFactor).add_(fold(group).to(device));
    left = left.slice(count);
  }
  return total;
}

ParameterIds compareOverRanks(const Channel& channel, const ParameterIds& ids,
                              at::TensorList tensors, c10::Device device) {
  if (tensors.empty() || channel.size() == 1 || agreeOn(channel, checksum(tensors, device)).front())
    return {};
  std::vector<at::Tensor> each;
  for (const at::Tensor& tensor : tensors)
    each.push_back(checksum(tensor, device));
  const std::vector<bool> agrees = agreeOn(channel, at::stack(each));
  ParameterIds differing;
  for (size_t i = 0; i < agrees.size(); ++i) {
    if (!agrees[i])
      differing.push_back(ids[i]);
  }
  return differing;
}

} // namespace gradplan
