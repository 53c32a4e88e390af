#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include <exception>
#include <stdexcept>

namespace gradplan {

using Work = c10::intrusive_ptr<c10d::Work>;

/// Gloo closes all its connections when a wait times out, so limits are kept by those who call.
inline constexpr std::chrono::hours kForever(24 * 365 * 10);

/// Without the backtrace that torch appends.
const char* messageOf(const std::exception& error);

/// A collective has failed or timed out.
struct LostContact : std::runtime_error {
  using std::runtime_error::runtime_error;
  explicit LostContact(const std::exception& cause) : std::runtime_error(messageOf(cause)) {}

  /// What this rank may itself have done to be left waiting.
  std::string advice;
};

/// Holds what the host's interrupt check threw.
struct Interruption : std::runtime_error, std::nested_exception {
  Interruption() : std::runtime_error("interrupted while waiting for the other ranks") {}
};

void checkForInterrupt();

/// On a device, this makes the current stream wait, and not the thread.
void await(const Work& work);

} // namespace gradplan
