#pragma once

#include "tests/emulator/timeline.h"

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

namespace emulator {

bool isOnDevice(const at::Tensor& tensor);

using StorageMap = c10::function_ref<c10::Storage(const c10::Storage&)>;

/// A tensor of the same layout over other storage, which may be on another device.
at::Tensor withStorage(const at::Tensor& tensor, StorageMap storageFor);
/// A CPU tensor over a device tensor's bytes.
at::Tensor hostAlias(const at::Tensor& tensor);
/// Gives `tensor` the shape and the storage of `source`, in place.
void assignLayout(const at::Tensor& tensor, const at::Tensor& source);

/// Books the kernel's use of a device tensor, and returns the bytes in its elements.
size_t touch(const at::Tensor& tensor, const Kernel& kernel, bool writes,
             const std::shared_ptr<Transfer>& transfer = nullptr);

} // namespace emulator
