#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include <exception>
#include <stdexcept>

namespace gradplan {

using Work = c10::intrusive_ptr<c10d::Work>;

/// A collective has failed or timed out.
struct LostContact : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Holds what the host's interrupt check threw.
struct Interruption : std::runtime_error, std::nested_exception {
  Interruption() : std::runtime_error("interrupted while waiting for the other ranks") {}
};

void checkForInterrupt();

/// On a device, this makes the current stream wait, and not the thread.
void await(const Work& work);

/// For the host backend's. An interrupt ends the wait.
void awaitOnHost(const Work& work);

} // namespace gradplan
