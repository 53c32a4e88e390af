#pragma once

#include "runtime/torch/channel.h"

namespace gradplan {

/// Waits until every rank has come to an unwrapped round.
///
/// A round that no wrapper forward feeds may be one rank's private business. Meeting first keeps
/// its collectives from pairing with those of the other ranks' next ordinary round. So the meeting
/// cannot use the group, and without a side channel it takes place in the store.
/// Warns after 30 s, and throws at the group's timeout.
void meetOtherRanks(const Channel& channel, uint64_t round);

/// Removes a meeting's keys. Call it after a collective, which shows that all ranks have left.
void clearMeeting(const Channel& channel, uint64_t round);

} // namespace gradplan
