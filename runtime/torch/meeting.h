#pragma once

#include "runtime/torch/channel.h"

namespace gradplan {

/// Waits in the store until every rank has come with the same `occasion`, which is used once.
///
/// A round that no wrapper forward feeds may be one rank's private business. Meeting first keeps
/// its collectives from pairing with those of the other ranks' next ordinary round.
/// Warns after 30 s, and throws at the group's timeout.
void meetOtherRanks(const Channel& channel, const std::string& occasion);

/// Removes a meeting's keys. Call it after a collective, which shows that all ranks have left.
void clearMeeting(const Channel& channel, const std::string& occasion);

} // namespace gradplan
