#pragma once

#include <c10/core/Allocator.h>

namespace gradplan {

using Allocate = c10::DataPtr (*)(c10::Allocator* self, size_t bytes);

/// From now on, `allocator.allocate()` calls `hook` instead. `original` gets the function that the
/// hook must call, before the hook can run. Returns false, and changes nothing, if the system
/// forbids it.
bool hookAllocations(c10::Allocator& allocator, Allocate hook, Allocate& original);

} // namespace gradplan
