#pragma once

// The protocol runs between calls into torch, whose errors are exceptions, so its own are too.

#include <exception>
#include <stdexcept>
#include <string>

namespace gradplan {

/// A collective has failed or timed out.
struct LostContact : std::runtime_error {
  using std::runtime_error::runtime_error;

  /// What this rank may itself have done to be left waiting.
  std::string advice;
};

/// Holds what ended a wait on this rank alone, such as Ctrl-C.
struct Interruption : std::runtime_error, std::nested_exception {
  Interruption() : std::runtime_error("interrupted while waiting for the other ranks") {}
};

/// A plan that does not fit the model, or ranks that do not fit one another.
struct Mismatch : std::runtime_error {
  using std::runtime_error::runtime_error;
};

} // namespace gradplan
