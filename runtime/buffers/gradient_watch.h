#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>

namespace gradplan {

/// Notices writes to a dense tensor that bump no version: through `.data`, or by a kernel.
///
/// Any such write first asks the storage for a writable address, and that is what it watches for.
/// So it need not read values, or wait for a device. The coordinator's lock guards all watches.
class GradientWatch {
public:
  /// `byValue`, it also takes a checksum, for which the host waits.
  GradientWatch(const at::Tensor& tensor, bool byValue);

  /// Also true after a write elsewhere in its storage, or a read through a writable address.
  bool mayBeWritten(const at::Tensor& tensor) const;
  /// Shows a write through an address that was taken earlier. False if there is no checksum.
  bool hasOtherValues(const at::Tensor& tensor) const;

  /// Call these around an access that leaves the rest of the tensor's storage alone. Gradients can
  /// be views of one buffer, and their watches then take no notice of it.
  static void beforeKnownAccess(const at::Tensor& tensor);
  static void afterKnownAccess(const at::Tensor& tensor);
  /// The same around autograd's accumulation. The trainer's hooks in between stay watched.
  static void beforeAccumulating(const at::Tensor& parameter);
  static void afterAccumulating(const at::Tensor& parameter);

private:
  class Storage;

  std::shared_ptr<Storage> storage_;
  int64_t offset_;
  uint64_t writes_ = 0;
  /// Also set for memory that cannot be watched.
  std::optional<int64_t> checksum_;
};

} // namespace gradplan
