#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <optional>

namespace c10d {
class GradBucket;
} // namespace c10d

namespace gradplan {

/// The public header declares this too, and documents it.
using DeferredCommHook =
    std::function<std::function<at::Tensor()>(std::shared_ptr<c10d::GradBucket>)>;

/// The wrapper's options that say where gradients are kept, and how they travel.
struct BufferSettings {
  std::optional<int64_t> capBytes;
  bool gradientsAsViews = false;
  bool lazyBuckets = false;
  std::optional<at::ScalarType> wireType;
  DeferredCommHook commHook;
};

} // namespace gradplan
