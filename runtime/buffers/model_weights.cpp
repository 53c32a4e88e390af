#include "runtime/buffers/model_weights.h"

#include "runtime/buffers/bucket_buffer.h"
#include "runtime/buffers/checksum.h"
#include "runtime/c10d/link_probe.h"

#include <llvm/Support/xxhash.h>

namespace gradplan {

std::string ModelWeights::describeLayout(ParameterId id) const {
  const at::Tensor& parameter = model_.tensor(id);
  // The stride of a one-element dimension places nothing.
  at::DimVector strides = parameter.layout() == at::kStrided ? gradientStrides(parameter)
                                                             : at::DimVector(parameter.dim());
  for (int64_t dim = 0; dim < parameter.dim(); ++dim)
    strides[dim] = parameter.size(dim) == 1 ? 1 : strides[dim];
  return c10::str("parameter '", model_.name(id), "' (", gradientType(parameter), ", shape ",
                  parameter.sizes(), ", strides ", at::IntArrayRef(strides), ")");
}

uint64_t ModelWeights::hashLayouts() const {
  const c10::Device first = model_.device();
  Words words;
  for (ParameterId id = 0; id < size(); ++id) {
    const at::Tensor& parameter = model_.tensor(id);
    words.insert(words.end(), {static_cast<int64_t>(gradientType(parameter)),
                               static_cast<int64_t>(parameter.device().type()),
                               parameter.device().index() - first.index()});
    if (parameter.layout() == at::kStrided && !parameter.is_nested()) {
      llvm::append_range(words, parameter.sizes());
      llvm::append_range(words, parameter.strides());
    }
  }
  return llvm::xxHash64(
      llvm::StringRef(reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int64_t)));
}

void ModelWeights::beginChecksum(const ParameterIds& ids) {
  const at::Tensor value = checksum(model_.tensors(ids), model_.device());
  checksum_ = {value.to(at::device(at::kCPU), /*non_blocking=*/true), Timestamp(model_.device())};
}

std::optional<uint64_t> ModelWeights::readChecksum() const {
  if (!checksum_ || !checksum_->arrival.isReached())
    return std::nullopt;
  return *checksum_->value.const_data_ptr<int64_t>();
}

ParameterIds ModelWeights::findDrifted(const ParameterIds& ids) const {
  return compareOverRanks(*channel, ids, model_.tensors(ids), model_.device());
}

Link ModelWeights::measureLink(int64_t gradientBytes, std::optional<int64_t> capBytes) const {
  return gradplan::measureLink(*channel, model_.device(), gradientBytes, capBytes);
}

} // namespace gradplan
