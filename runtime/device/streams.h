#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <optional>

// c10's generic streams serve every kind of device. On a CPU there is one, and nothing to order.

namespace gradplan {

inline c10::Stream currentStream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

/// False where torch is too old to tell.
bool isCapturing(const auto& stream) {
  if constexpr (requires { stream.is_capturing(); })
    return stream.is_capturing();
  else
    return false;
}

/// Puts `waiting` behind all that `earlier` has been given so far.
inline void waitForStream(c10::Stream waiting, c10::Stream earlier) {
  if (waiting == earlier)
    return;
  c10::Event given(earlier.device_type());
  given.record(earlier);
  given.block(waiting);
}

/// Keeps the tensor's memory from reuse until the stream is done with it, as `record_stream` does.
inline void recordStream(const at::Tensor& tensor, c10::Stream stream) {
  c10::impl::VirtualGuardImpl(stream.device_type())
      .recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
}

/// Orders the uses of a lasting buffer, each of which may come on another stream.
class BufferOrder {
public:
  /// Call after allocating the buffer, and before each use of it on the current stream.
  void use(const at::Tensor& buffer) {
    if (buffer.is_cpu())
      return;
    const c10::Stream current = currentStream(buffer.device());
    if (latest_ && *latest_ != current) {
      waitForStream(current, *latest_);
      recordStream(buffer, current);
    }
    latest_ = current;
  }

private:
  std::optional<c10::Stream> latest_;
};

} // namespace gradplan
