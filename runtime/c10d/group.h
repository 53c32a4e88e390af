#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace gradplan {

// The public header declares these too, and documents them.

using Group = c10::intrusive_ptr<c10d::ProcessGroup>;
using SideBackendFactory = std::function<c10::intrusive_ptr<c10d::Backend>(
    const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
    std::chrono::milliseconds timeout, const std::string& interface)>;

} // namespace gradplan
