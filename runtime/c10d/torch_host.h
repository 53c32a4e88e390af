#pragma once

#include "runtime/protocol/errors.h"
#include "runtime/protocol/host.h"

#include <torch/csrc/distributed/c10d/Work.hpp>

namespace gradplan {

using Work = c10::intrusive_ptr<c10d::Work>;

/// Gloo closes all its connections when a wait times out, so limits are kept by those who call.
inline constexpr std::chrono::hours kForever(24 * 365 * 10);

/// Gives the protocol torch's warnings, errors and settings.
const Host& torchHost();

/// Without the backtrace that torch appends.
const char* messageOf(const std::exception& error);

/// A wait calls the check a few times a second, and ends with an `Interruption` if that throws.
void useInterruptCheck(void (*check)());
void checkForInterrupt();

/// On a device, this makes the current stream wait, and not the thread.
void await(const Work& work);

} // namespace gradplan
