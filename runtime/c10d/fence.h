#pragma once

#include "runtime/c10d/collective_tap.h"

#include <c10/core/Event.h>

#include <map>

namespace gradplan {

/// Keeps our collectives and those on other communicators in the host's order on the device.
///
/// Each of NCCL's communicators has its own stream, and ranks deadlock if two of them start in
/// different orders. Nothing waits where that cannot happen: within one communicator, on the CPU,
/// under Gloo, or where NCCL keeps the order itself. One serves one backward pass.
class Fence {
public:
  /// Puts the current stream behind what this one must not overtake.
  void before(const TappedCollective& collective) const;
  void after(const TappedCollective& collective, const Work& work);
  /// Lets go of one that the current stream is behind, since a work keeps its tensors alive.
  void forget(const Work& work);

  /// Puts the current stream behind all of ours, for when no later collective will be seen.
  void waitForOwn() const;

private:
  struct Running {
    /// The one that was current when it was issued.
    c10::Stream stream;
    const c10d::Backend* communicator;
    bool isOwn;
    Work work;
    /// For one without a work.
    std::shared_ptr<c10::Event> end;

    void wait() const;
  };

  /// A communicator runs its collectives in order, so the latest stands for all. The flag is
  /// `isOwn`: the order of the model's collectives among themselves is the model's business.
  std::map<std::pair<const c10d::Backend*, bool>, Running> latest_;
};

} // namespace gradplan
