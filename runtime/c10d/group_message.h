#pragma once

#include "runtime/c10d/group.h"
#include "runtime/c10d/waiting.h"
#include "runtime/protocol/messages/hops.h"

namespace gradplan {

/// A message that is being merged over the trainer's own group. That works wherever DDP does, but
/// on a device the result costs the host a wait for all that is queued there.
class GroupMessage {
public:
  GroupMessage(const Group& group, c10::Device device, const Words& words, Combine combine);

  const Work& work() const { return work_; }
  Words receive() const;

private:
  Combine combine_;
  at::Tensor tensor_;
  Work work_;
};

} // namespace gradplan
