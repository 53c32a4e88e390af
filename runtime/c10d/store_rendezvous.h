#pragma once

#include "runtime/protocol/messages/rendezvous.h"

#include <torch/csrc/distributed/c10d/Store.hpp>

namespace gradplan {

/// A rendezvous for ranks that have no side channel. It cannot use their group, where it would pair
/// with whatever collective a rank that is not coming has gone on to.
class StoreRendezvous {
public:
  StoreRendezvous(c10::intrusive_ptr<c10d::Store> store, int rank, int size)
      : store_(std::move(store)), rank_(rank), size_(size) {}

  void moveTo(Position position);
  void arrive(Position position);
  /// Nothing if there is none after the `pause`.
  std::optional<Rendezvous::Outcome> awaitOutcome(std::chrono::microseconds pause);
  /// Stops waiting. The first outcome to be written binds all, so they may yet have met.
  Rendezvous::Outcome decide();

private:
  c10::intrusive_ptr<c10d::Store> store_;
  int rank_;
  int size_;
  Position arrivedAt_ = 0;
  bool cameLast_ = false;
  std::optional<Position> lastMet_;
};

} // namespace gradplan
