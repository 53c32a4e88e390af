#pragma once

#include "runtime/protocol/host.h"

namespace gradplan {

/// Gives the protocol torch's warnings, errors and settings.
const Host& torchHost();

} // namespace gradplan
