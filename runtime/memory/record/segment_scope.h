#pragma once

#include "runtime/memory/record/recorder.h"

namespace gradplan {

/// While one is open, this thread's operators are recorded, and autograd saves references to their
/// values. The segment's code runs once, as if it had no checkpoint.
class SegmentScope {
public:
  /// Call it once before the first scope. From then on, each write in place costs a lookup.
  static void prepare();

  /// Whether a segment can begin here. In backward, or under a transform, none can.
  static bool canBegin();
  /// Those of the script, or of a checkpoint that runs as written. They come before ours.
  static bool hasOtherHooks();
  /// Whether this thread is in a segment of any kind, or in one that is a checkpoint.
  static bool isInSegment();
  static bool isInCheckpoint();

  /// Evicts from the segment that this thread is recording, if that is one of the tracker's.
  static bool evictUnfinished(const MemoryTracker& tracker);

  /// For a block that has no checkpoint.
  SegmentScope(const RecordingContext& context, std::string name);
  /// For one of the script's own checkpoints. A block around it ends here. Inside another
  /// checkpoint, it needs no context.
  SegmentScope(const RecordingContext* context, std::function<void()> function,
               at::TensorList inputs, bool isReentrant);
  ~SegmentScope() { end(); }
  SegmentScope(const SegmentScope&) = delete;
  SegmentScope& operator=(const SegmentScope&) = delete;

  void end() noexcept;

private:
  std::weak_ptr<Recorder> recorder_;
  bool isNested_ = false;
};

} // namespace gradplan
