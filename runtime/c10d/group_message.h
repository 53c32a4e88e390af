#pragma once

#include "runtime/c10d/torch_host.h"
#include "runtime/protocol/messages/hops.h"

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <future>

namespace gradplan {

/// The public header declares this too.
using Group = c10::intrusive_ptr<c10d::ProcessGroup>;

/// Starts to merge a message over the trainer's own group. That works wherever DDP does, but on a
/// device the result costs the host a wait for all that is queued there. `get` calls `wait`.
std::future<Words> mergeOverGroup(const Group& group, c10::Device device, const Words& words,
                                  Combine combine, std::function<void(const Work&)> wait = await);

} // namespace gradplan
