#pragma once

#include "runtime/torch/channel.h"

namespace gradplan {

/// Finds out whether an unwrapped pass is a round, which it is if all ranks run one.
///
/// A rank that has begun a round or a collective that this one has not is not coming. Until there
/// is such evidence, a rank may just be slow. The meeting cannot use the group, where it would pair
/// with that collective, so without a side channel it takes place in the store.
class Meetings {
public:
  explicit Meetings(const Channel& channel) : channel_(channel) {}

  /// This rank goes on to something that all ranks of the group take part in.
  void passCollective();
  void beginRound(uint64_t round);
  void endRound(uint64_t round);
  /// While on, this rank is out of inputs, and will take part in whatever round the others run.
  void attendAll(bool on);
  /// This process is ending.
  void leave();

  /// Whether all ranks have come. Warns after 30 s, and throws at the group's timeout.
  bool meet();

private:
  void moveTo(Position position);
  std::optional<bool> meetOnSideChannel(PeerRendezvous& rendezvous);
  std::optional<bool> meetInStore(c10d::Store& store);

  const Channel& channel_;
  Position position_ = 0;
  bool attendsAll_ = false;
  /// The meeting in the store that the current round began with.
  std::optional<Position> metInStore_;
};

} // namespace gradplan
