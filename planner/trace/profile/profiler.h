#pragma once

#include "planner/trace/active_tracer.h"
#include "planner/trace/model.h"
#include "planner/trace/profile/allocations.h"
#include "planner/trace/profile/kernel_work.h"
#include "planner/trace/profile/module_log.h"

namespace gradplan {

/// Records the kernels that run on a model's device and the memory that they use, on all threads.
/// It goes by shapes, so it needs no weights, and the same step always gives the same profile.
///
/// At most one may exist at a time.
class Profiler {
public:
  /// `asCpu` says whose workspaces to count.
  Profiler(const Model& model, at::TensorList buffers, bool asCpu);

  /// How many have run. Until the profile is priced, each counts as a microsecond.
  uint32_t kernels() const { return count_; }

  void enterModule(std::string name);
  void leaveModule();

  /// Call it when a memory budget has recorded a segment, and call its result when backward reaches
  /// that segment. Null unless a profiler exists.
  static std::function<void()> noteSegment(const Tape& tape, const std::string& module);

  /// All up to now.
  Profile profile();

private:
  using Active = ActiveTracer<Profiler>;

  static std::unique_ptr<at::ObserverContext> onStart(const at::RecordFunction& call);
  static void onEnd(const at::RecordFunction& call, at::ObserverContext* context);
  void record(const OperatorCall& call, bool isInPlaceOnDevice);
  void noteGradient(Leaf leaf);
  bool isOnDevice(const at::Tensor& tensor) const;
  std::vector<at::Tensor> tensorsOnDevice(llvm::ArrayRef<c10::IValue> values) const;

  const Model& model_;
  bool asCpu_;
  std::vector<Kernel> kernels_;
  std::atomic<uint32_t> count_ = 0;
  Allocations allocations_;
  ModuleLog modules_;
  std::vector<Tape> tapes_;
  std::vector<Replay> replays_;
  Active active_{*this, "step"};
};

} // namespace gradplan
