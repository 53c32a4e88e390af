#include "tests/emulator/tensors.h"

#include "tests/emulator/device.h"
#include "tests/emulator/memory.h"

#include <ATen/EmptyTensor.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/ops/_sparse_coo_tensor_with_dims_and_tensors.h>

namespace emulator {
namespace {

/// Reaches a sparse tensor's parts without showing the dispatcher an operator.
at::SparseTensorImpl& sparse(const at::Tensor& tensor) {
  return *static_cast<at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
}

} // namespace

bool isOnDevice(const at::Tensor& tensor) {
  return tensor.defined() && tensor.device().type() == kDeviceType;
}

at::Tensor withStorage(const at::Tensor& tensor, StorageMap storageFor) {
  if (tensor.is_sparse()) {
    const at::SparseTensorImpl& parts = sparse(tensor);
    const at::Tensor values = withStorage(parts.values(), storageFor);
    return at::_sparse_coo_tensor_with_dims_and_tensors(
        parts.sparse_dim(), parts.dense_dim(), tensor.sizes(),
        withStorage(parts.indices(), storageFor), values, values.options().layout(at::kSparse),
        parts.coalesced());
  }
  c10::Storage storage = storageFor(tensor.storage());
  const c10::DispatchKeySet keys(
      storage.device_type() == kDeviceType ? c10::DispatchKey::PrivateUse1 : c10::DispatchKey::CPU);
  at::Tensor result =
      at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, tensor.dtype());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                      tensor.storage_offset());
  result._set_conj(tensor.is_conj());
  result._set_neg(tensor.is_neg());
  return result;
}

at::Tensor hostAlias(const at::Tensor& tensor) {
  return withStorage(
      tensor, [](const c10::Storage& storage) { return memory().hostStorage(storage.data_ptr()); });
}

void assignLayout(const at::Tensor& tensor, const at::Tensor& source) {
  if (tensor.is_sparse()) {
    const at::SparseTensorImpl& from = sparse(source);
    sparse(tensor).raw_resize_(from.sparse_dim(), from.dense_dim(), source.sizes());
    sparse(tensor).set_indices_and_values_unsafe(from.indices(), from.values());
    sparse(tensor).set_coalesced(from.coalesced());
    return;
  }
  // A detached tensor refuses even a change to the same layout.
  if (tensor.is_alias_of(source) && tensor.sizes() == source.sizes() &&
      tensor.strides() == source.strides() && tensor.storage_offset() == source.storage_offset())
    return;
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  impl.set_storage_keep_dtype(source.storage());
  impl.set_sizes_and_strides(source.sizes(), source.strides(), source.storage_offset());
}

size_t touch(const at::Tensor& tensor, const Kernel& kernel, bool writes,
             const std::shared_ptr<Transfer>& transfer) {
  if (tensor.is_sparse()) {
    return touch(sparse(tensor).indices(), kernel, writes, transfer) +
           touch(sparse(tensor).values(), kernel, writes, transfer);
  }
  if (tensor.numel() == 0)
    return 0;
  const size_t begin = tensor.storage_offset() * tensor.itemsize();
  const size_t span =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
  memory().touch(tensor.storage().data_ptr(), {kernel, writes, begin, begin + span, transfer});
  return std::min(span, tensor.nbytes()); // An expanded tensor is read only once.
}

} // namespace emulator
