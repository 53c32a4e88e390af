#pragma once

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
  ~Profiler();
  Profiler(const Profiler&) = delete;
  Profiler& operator=(const Profiler&) = delete;

  /// How many have run. Until the profile is priced, each counts as a microsecond.
  uint32_t kernels() const { return count_; }

  void enterModule(std::string name);
  void leaveModule();

  /// For a segment under a memory budget. The first is empty unless a profiler exists.
  static std::optional<uint32_t> position();
  static void noteReplay(const Tape& tape, std::string module, uint32_t recordedAt);

  /// All up to now.
  Profile profile();

private:
  struct Running;

  static std::unique_ptr<at::ObserverContext> onStart(const at::RecordFunction& call);
  static void onEnd(const at::RecordFunction& call, at::ObserverContext* context);
  void record(const OperatorCall& call, const Running& running);
  void noteGradient(Leaf leaf);
  bool isOnDevice(const at::Tensor& tensor) const;
  std::vector<at::Tensor> tensorsOnDevice(llvm::ArrayRef<c10::IValue> values) const;

  const Model& model_;
  bool asCpu_;
  at::CallbackHandle callback_;
  std::vector<Kernel> kernels_;
  std::atomic<uint32_t> count_ = 0;
  Allocations allocations_;
  ModuleLog modules_;
  std::vector<Tape> tapes_;
  std::vector<Replay> replays_;
};

} // namespace gradplan
