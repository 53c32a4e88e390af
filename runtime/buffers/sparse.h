#pragma once

#include "runtime/buffers/gradient.h"
#include "runtime/c10d/channel.h"

namespace gradplan {

/// Averages gradients that are sparse on some ranks and missing on the rest, and returns the bytes
/// that this rank sent. It gathers, because NCCL has no sparse all-reduce.
int64_t averageSparse(const Channel& channel, llvm::ArrayRef<Gradient*> gradients);

} // namespace gradplan
