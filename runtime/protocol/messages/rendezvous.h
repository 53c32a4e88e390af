#pragma once

#include "runtime/protocol/messages/hops.h"

#include <functional>
#include <limits>
#include <map>
#include <optional>

namespace gradplan {

/// How far a rank has come in the order of rounds and collectives that all ranks share.
using Position = int64_t;

/// What ranks may meet for between two collectives. Each has a position of its own, in this order.
enum class Meeting : uint8_t { LateParameters, UnwrappedPass, OptimizerStep, Exit };
inline constexpr Position kPositionsPerCollective = 4;

constexpr Meeting meetingAt(Position position) {
  return static_cast<Meeting>(position % kPositionsPerCollective);
}

/// Collectives are counted afresh from each end of a round, so a miscount does not last.
inline constexpr int kCollectiveBits = 28;

constexpr Position positionInRound(uint64_t round) {
  return static_cast<Position>(((2 * round) - 1) << kCollectiveBits);
}

constexpr Position positionAfterRound(uint64_t round) {
  return static_cast<Position>((2 * round) << kCollectiveBits);
}

/// One rank's part in finding out whether all ranks come to a meeting at some position.
///
/// Arrivals spread by recursive doubling. A rank that has gone past the position tells the peers
/// that wait for it, and they tell theirs. So all who came get the same outcome, no timer plays a
/// part, and nothing is sent unless some rank comes to a meeting.
class Rendezvous {
public:
  static constexpr Position kEnd = std::numeric_limits<Position>::max();

  struct Notice {
    enum class Kind : uint8_t {
      /// The sender is at this position, and so are all whom it has heard from.
      Arrived,
      /// It waits for the receiver at this position.
      Waiting,
      /// It will come to no meeting before this position.
      Passed,
    };
    Kind kind;
    Position position;
  };

  enum class Outcome : uint8_t { Met, Missed };

  /// Notices to one peer must reach it in order.
  using Send = std::function<void(int peer, Notice notice)>;

  Rendezvous(llvm::SmallVector<Hop> hops, Send send);

  /// This rank will come to no meeting before `position`.
  void moveTo(Position position);
  /// It will come to none at all. Its peers are told at once, as it may not be there to answer.
  void leave();
  /// While on, it comes to any meeting that a peer waits for it at.
  void attendAll(bool on);

  void arrive(Position position);
  void hear(int peer, Notice notice);

  /// While a meeting is undecided, the peer whose notice it needs.
  std::optional<int> awaitedPeer() const;
  /// That of the latest meeting, once it is decided.
  Outcome outcome() const { return outcome_; }

private:
  struct Peer {
    std::optional<Position> arrivedAt;
    /// Unanswered.
    std::optional<Position> waitsAt;
    std::optional<Position> toldOfArrivalAt;
    Position earliest = 0;
  };

  struct Attempt {
    Position position = 0;
    size_t hop = 0;
    bool hasSent = false;
  };

  void update();
  /// Takes the hops that it can. Returns nothing if it must wait for a peer.
  std::optional<Outcome> takeHops(Attempt& attempt);

  llvm::SmallVector<Hop> hops_;
  Send send_;
  std::map<int, Peer> peers_;
  /// The first position at which this rank may still meet.
  Position earliest_ = 0;
  std::optional<Attempt> attempt_;
  Outcome outcome_ = Outcome::Missed;
  bool attendsAll_ = false;
};

} // namespace gradplan
