#pragma once

#include "planner/trace/engine.h"
#include "runtime/memory/record/tape_kernels.h"
#include "runtime/memory/record/weight_index.h"

#include <llvm/ADT/SetVector.h>

#include <deque>

namespace gradplan {

/// What the segments of one budget share.
struct RecordingContext {
  c10::Device device;
  /// Whose speeds price the operators. No clock is read, so a rerun chooses the same.
  Device prices;
  std::shared_ptr<const WeightIndex> weights;
  std::shared_ptr<MemoryTracker> tracker;
  BackwardCount backwards = std::make_shared<std::atomic<uint64_t>>();
};

/// Writes one call of a segment to a tape. Only the thread that runs the segment may call it.
///
/// Whatever it has not seen being made is an input, and stays in memory. So an operator that it
/// cannot record, or a kernel that is no operator, costs memory and never changes a result.
class Recorder {
public:
  /// Without a name, the segment goes by the module that holds its weights.
  Recorder(RecordingContext context, std::string name, std::optional<Rerun> checkpoint);

  bool isCheckpoint() const { return kernels_->checkpoint.has_value(); }

  /// `run` runs the operator, on the arguments at the top of the stack.
  void record(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack& stack,
              llvm::function_ref<void()> run);
  SavedTensor::Reference save(const at::Tensor& tensor);
  /// Before `tensor.data = data`.
  void noteAssignment(const at::Tensor& tensor, const at::Tensor& data);

  /// What a checkpoint inside the segment saves is dropped when it ends, as the script meant.
  void beginNested(at::TensorList inputs);
  void endNested();

  /// For when no finished segment has anything left to evict. Returns whether this one had.
  bool evictAll();
  bool belongsTo(const MemoryTracker& tracker) const { return context_.tracker.get() == &tracker; }

  /// Hands the tape and the saved values to the tracker.
  void finish();

private:
  /// A storage that the segment has used, or a tensor that it has saved whole.
  struct Slot {
    /// It may be dead, but keeps its address.
    c10::StorageImpl& target() const { return *storage._unsafe_get_target(); }

    size_t index = 0;
    /// Null for a tensor that is saved whole.
    WeakStorage storage{c10::intrusive_ptr<c10::StorageImpl>()};
    /// Set while an operator of the tape has made its present contents.
    std::optional<ValueId> value;
    PointerWatch watch;
    /// Its last bits could differ in a replay.
    bool isUnsteady = false;
    /// What has made its contents instead, if that is known.
    std::string obstacle;
    bool isFromCollective = false;
    /// The input that stands for its latest snapshot.
    std::optional<ValueId> input;
    std::weak_ptr<SavedStorage> saved;
    /// The nested checkpoint that alone has saved it, counting from 1.
    size_t nested = 0;
  };

  struct Use {
    Slot* slot;
    bool isWritten;
  };

  struct Call;

  Slot& slotOf(const at::Tensor& tensor);
  void stopWatching(Slot& slot, const at::Tensor& tensor);
  void makeInput(Slot& slot, std::string obstacle);
  ValueId addValue(Tape::Value value, Data data);
  Snapshot::Guard guardFor(const at::Tensor& tensor, bool isAten);
  Call beginCall(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                 llvm::ArrayRef<c10::IValue> arguments);
  void addOperands(Call& call);
  void addResults(Call& call, llvm::ArrayRef<c10::IValue> returned);
  void addOperator(Call& call, std::vector<at::Tensor> outputs);

  // Copies that torch makes out of the recorder's sight, and that the tape can make again.
  void addClone(const Call& write, const at::Tensor& clone);
  void addCachedCast(const at::Tensor& tensor);

  void noteCollective(Call& call, bool isSmall);
  bool isOnOtherStream(c10::Device device) const;
  std::shared_ptr<SavedStorage> saveStorage(const at::Tensor& tensor, size_t nested);
  void hold(Slot& slot);
  bool evict(Slot& slot);

  // The end of a recording: what the segment must keep, and whether it may run as written.
  std::vector<std::shared_ptr<SavedStorage>> addSavedValues(RecordedSegment& segment);
  void dropUnneeded(const RecordedSegment& segment);
  int64_t bytesHeldOnlyHere(const Slot& slot) const;
  /// Notes what stays because it cannot be replayed. Returns the bytes that no collective made.
  int64_t findObstacles();
  std::string nameFromWeights() const;

  RecordingContext context_;
  std::string name_;
  std::optional<c10::Stream> stream_;
  engine::NodeRange nodes_ = engine::NodeRange::startingNow();

  /// The operator that is running, if it changes its first argument in place.
  const Call* write_ = nullptr;

  Tape tape_;
  Values values_;
  std::shared_ptr<TapeKernels> kernels_ = std::make_shared<TapeKernels>();
  std::deque<Slot> slots_;
  llvm::DenseMap<const c10::StorageImpl*, Slot*> slotsByStorage_;
  /// Those that are saved, and have not been evicted.
  std::vector<Slot*> holding_;
  /// One for each of the kernels' `saved`.
  std::vector<std::weak_ptr<SavedStorage>> saved_;
  llvm::SmallSetVector<const WeightIndex::Entry*, 32> weights_;

  /// Each open checkpoint inside the segment: its number, and its saved inputs.
  std::vector<std::pair<size_t, std::shared_ptr<void>>> openNested_;
  size_t nestedCount_ = 0;

  int64_t inputBytes_ = 0;
  bool hasEvicted_ = false;
  bool usesOtherDevice_ = false;
  bool hasCollective_ = false;
  bool hasLargeCollective_ = false;
};

} // namespace gradplan
