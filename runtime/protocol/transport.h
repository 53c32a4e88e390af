#pragma once

#include "runtime/protocol/messages/rendezvous.h"

#include <llvm/ADT/ArrayRef.h>

#include <memory>
#include <string>

namespace gradplan {

/// Carries the protocol's own small messages among the ranks of one process group.
///
/// One thread calls it at a time, and all ranks merge the same messages in the same order. A call
/// that waits can throw `LostContact` or `Interruption`.
class Transport {
public:
  /// A message that is being merged with those of the other ranks.
  class Message {
  public:
    virtual ~Message() = default;
    /// Whether there is nothing to gain by putting `receive` off.
    virtual bool isDue() const = 0;
    /// Waits for the result. Call it once.
    virtual Words receive() = 0;
  };

  virtual ~Transport() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  /// It exceeds `size` only in a group of torch's `fake` backend, whose other ranks never answer.
  virtual int nominalSize() const { return size(); }
  /// Rises with each transport of the group, and is the same on all ranks.
  virtual int64_t generation() const = 0;

  virtual std::unique_ptr<Message> merge(Words words, Combine combine) const = 0;

  /// What sums of gradients are divided by from now on, if not the size of the group.
  void divideBy(std::optional<int> ranks) { divisor_ = ranks; }
  /// What turns a sum over the ranks into their mean.
  double share() const { return 1.0 / divisor_.value_or(nominalSize()); }

  Words maxOverRanks(Words numbers) const {
    return merge(std::move(numbers), Combine::Max)->receive();
  }
  /// Each rank's numbers, of which all give the same count.
  std::vector<Words> gatherNumbers(llvm::ArrayRef<int64_t> numbers) const;

private:
  std::optional<int> divisor_;
};

/// What only a session needs of it: to meet the other ranks, and to tell which is lost.
class SessionTransport : public Transport {
public:
  /// These are those of a `Rendezvous`. `meet` waits, and returns whether all ranks have come.
  virtual void moveTo(Position position) = 0;
  virtual bool meet(Position position) = 0;
  virtual bool canAttendAll() const = 0;
  virtual void attendAll(bool on) = 0;

  /// Call after a `LostContact`. Returns the rank that has died or stopped, if that can be told.
  virtual std::optional<int> findLostRank() = 0;
  /// Tells the other ranks not to wait for this one.
  virtual void giveUp() = 0;
};

/// Such as `ranks 1, 3`.
std::string nameRanks(llvm::ArrayRef<int> ranks);

} // namespace gradplan
