#pragma once

#include "planner/trace/values.h"
#include "runtime/device/pointer_watch.h"

#include <ATen/SequenceNumber.h>

#include <atomic>
#include <memory>

namespace gradplan {

/// Call it once. All threads' operators then call `beforeWrite` for each tensor that they write to.
void watchWrites();
/// Those that count on what the storage holds now get a copy.
void beforeWrite(c10::StorageImpl* storage);

/// Counts the `backward()` calls that have reached one model's segments.
using BackwardCount = std::shared_ptr<std::atomic<uint64_t>>;

/// A copy that no dispatch mode, recording or autograd sees.
c10::Storage copyOf(const c10::Storage& storage);

/// What a storage held at one moment. It shares the storage, until something is about to write to
/// that. Any thread may call it.
class Snapshot {
public:
  enum class Guard : uint8_t {
    /// Only operators count as writes. A kernel that takes a weight's address must not copy it.
    Operators,
    /// The same, but it takes no copy once backward has begun. The write is then the optimizer's,
    /// and a graph that is merely still alive must not cost a second set of weights.
    OperatorsUntilBackward,
    Pointers,
    /// For memory that may be written through an address that is out already.
    Copy
  };

  /// For a storage that nobody else writes to.
  explicit Snapshot(c10::Storage storage)
      : storage_(std::move(storage)), bytes_(storage_.nbytes()) {}
  ~Snapshot();
  Snapshot(const Snapshot&) = delete;
  Snapshot& operator=(const Snapshot&) = delete;

  /// While one lives, an operator reads the storage, and may take its address with no effect.
  class Read {
  public:
    /// Throws if the contents are lost.
    explicit Read(std::shared_ptr<Snapshot> snapshot);
    /// Of the present contents. All who take one between two writes share it.
    Read(const c10::Storage& storage, Guard guard, const BackwardCount& backwards);
    ~Read();
    Read(Read&&) = default;
    Read& operator=(Read&&) = default;

    const std::shared_ptr<Snapshot>& snapshot() const { return snapshot_; }
    const c10::Storage& storage() const { return storage_; }

  private:
    std::shared_ptr<Snapshot> snapshot_;
    c10::Storage storage_;
  };

  /// Only for one that was made by the constructor.
  const c10::Storage& unguarded() const { return storage_; }
  bool shares(const c10::StorageImpl* storage) const;
  int64_t bytes() const { return static_cast<int64_t>(bytes_); }

  /// Whether a snapshot shows that nothing has written to it since autograd gave out this number.
  static bool isUnchangedSince(const c10::Storage& storage, uint64_t sequence);

private:
  friend void beforeWrite(c10::StorageImpl* storage);

  static std::shared_ptr<Snapshot> copy(const c10::Storage& storage);
  void beginRead();

  c10::Storage storage_;
  size_t bytes_;
  /// Set while it shares this storage with the script.
  c10::StorageImpl* shared_ = nullptr;
  Guard guard_ = Guard::Operators;
  PointerWatch watch_;
  int reads_ = 0;
  /// Set if it began as a copy of this storage.
  const c10::StorageImpl* copied_ = nullptr;
  uint64_t sequence_ = at::sequence_number::peek();
  BackwardCount backwards_;
  uint64_t backwardsAtRead_ = 0;
};

/// A saved tensor's storage that the script holds too. Autograd would see what the script writes
/// to it, so after a write this keeps the storage alive.
class EscapedStorage {
public:
  static std::shared_ptr<EscapedStorage> watch(const c10::Storage& storage);

  explicit EscapedStorage(const c10::Storage& storage) : weak_(storage.getWeakStorageImpl()) {}
  ~EscapedStorage();
  EscapedStorage(const EscapedStorage&) = delete;
  EscapedStorage& operator=(const EscapedStorage&) = delete;

  /// Null once all have let go of it.
  c10::Storage lock() const { return weak_.lock(); }
  bool isOverwritten() const;

private:
  friend void beforeWrite(c10::StorageImpl* storage);

  WeakStorage weak_;
  c10::Storage overwritten_;
};

/// Tells whether a storage has been written to since. It keeps none alive and copies nothing.
class WriteWatch {
public:
  explicit WriteWatch(const c10::Storage& storage);
  ~WriteWatch();
  WriteWatch(const WriteWatch&) = delete;
  WriteWatch& operator=(const WriteWatch&) = delete;

  /// Returns the storage, if it is alive and sure to hold what it held.
  c10::Storage end();

private:
  friend void beforeWrite(c10::StorageImpl* storage);
  friend class Snapshot::Read;

  /// Under the readers' lock. Returns whether the storage was watched and unwritten until now.
  bool stop();

  WeakStorage weak_;
  PointerWatch pointers_;
  bool isOn_ = false;
};

} // namespace gradplan
