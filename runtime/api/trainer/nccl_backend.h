#pragma once

#include "gradplan/data_parallel.h"

namespace gradplan {

/// Also makes `device` this thread's current one. Throws in a build without NCCL.
c10::intrusive_ptr<c10d::Backend> makeNccl(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                           int size, std::chrono::milliseconds timeout,
                                           c10::Device device);

} // namespace gradplan
