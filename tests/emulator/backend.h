#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace emulator {

/// A communicator with NCCL's rules of order, which moves its bytes over `gloo`.
c10::intrusive_ptr<c10d::Backend> makeBackend(c10::intrusive_ptr<c10d::Backend> gloo);

} // namespace emulator
