#pragma once

namespace emulator {

/// Gives the device ATen's operators, dense and sparse, and autocast.
void registerKernels();

} // namespace emulator
