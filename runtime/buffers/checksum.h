#pragma once

#include "planner/ir/parameter.h"
#include "runtime/c10d/channel.h"

namespace gradplan {

/// A scalar on `device` that is the same for tensors with the same bits, and almost never for
/// others. It leaves out those that are undefined, not dense, or of a Python subclass. The host
/// does not wait for it.
at::Tensor checksum(at::TensorList tensors, c10::Device device);

/// A collective, for which the host waits. Returns those of the `ids` whose tensors are not the
/// same on all ranks.
ParameterIds compareOverRanks(const Channel& channel, const ParameterIds& ids,
                              at::TensorList tensors, c10::Device device);

} // namespace gradplan
