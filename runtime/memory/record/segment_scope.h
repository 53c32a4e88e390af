#pragma once

#include "runtime/memory/record/recorder.h"

namespace gradplan {

/// While one is open, this thread's operators are recorded, and autograd saves references to their
/// values. The segment's code runs once, as if it had no checkpoint.
class SegmentScope {
public:
  /// One of the script's own checkpoints.
  struct Checkpoint {
    std::function<void()> function;
    std::vector<at::Tensor> inputs;
    bool isReentrant = false;
  };

  /// Call it once before the first scope. From then on, each write in place costs a lookup.
  static void prepare();

  /// Whether a segment can begin here. In backward, or under a transform, none can.
  static bool canBegin();
  /// Those of the script, or of a checkpoint that runs as written. They come before ours.
  static bool hasOtherHooks();
  /// Whether this thread is in a segment of any kind, or in one that is a checkpoint.
  static bool isInSegment();
  static bool isInCheckpoint();

  /// As `MemoryTracker::create` takes it.
  static bool evictUnfinished(const MemoryTracker& tracker);

  /// For a block that has no checkpoint.
  SegmentScope(const RecordingContext& context, std::string name);
  /// A block around it ends here. Inside another checkpoint, it needs no context.
  SegmentScope(const RecordingContext* context, Checkpoint checkpoint);
  ~SegmentScope() { end(); }
  SegmentScope(const SegmentScope&) = delete;
  SegmentScope& operator=(const SegmentScope&) = delete;

  void end() noexcept;

private:
  std::weak_ptr<Recorder> recorder_;
  bool isNested_ = false;
};

} // namespace gradplan
