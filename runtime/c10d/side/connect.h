#pragma once

#include "runtime/c10d/group.h"
#include "runtime/c10d/side/side_channel.h"

namespace gradplan {

/// A collective. Tries the host's network interfaces in turn, and returns null on all ranks unless
/// all have connected. `store` is for this call alone, and `group` reduces tensors on `device`.
std::unique_ptr<SideChannel> connectSideChannel(const Group& group, c10::Device device,
                                                const c10::intrusive_ptr<c10d::Store>& store,
                                                const SideBackendFactory& makeBackend);

} // namespace gradplan
