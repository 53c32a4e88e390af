#pragma once

#include "planner/ir/device.h"
#include "planner/trace/activations.h"
#include "runtime/memory/versions.h"

namespace gradplan {

/// What a segment does, as far as that decides whether its recompute can be left out.
struct Effects {
  /// From its operators' shapes. No clock is read, so a rerun gives the same.
  Microseconds time = 0;
  bool hasCollectives = false;
  /// It draws from a generator of its own, which a checkpoint does not restore.
  bool hasOwnGenerator = false;
  /// It writes in place to a buffer of the model, or to another tensor that it did not make.
  bool changesBuffers = false;
  bool changesOthers = false;
  /// A tensor that it made outlives it, and is not among its outputs.
  bool leaks = false;
  /// It has tensors on an accelerator that the budget does not count.
  bool usesOtherDevice = false;
  /// Of the weights and constants that it reads.
  Versions reads;
};

/// Watches the operators of this thread, for as long as it lives.
class Inspector {
public:
  explicit Inspector(c10::Device device);
  ~Inspector();
  Inspector(const Inspector&) = delete;
  Inspector& operator=(const Inspector&) = delete;

  Effects finish(at::TensorList outputs, at::TensorList buffers);

private:
  struct Running;

  static std::unique_ptr<at::ObserverContext> onStart(const at::RecordFunction& call);
  static void onEnd(const at::RecordFunction& call, at::ObserverContext* context);
  void noteInputs(const at::RecordFunction& call);

  c10::Device device_;
  Device prices_;
  Inspector* outer_;
  at::CallbackHandle callback_;
  bool cachedCasts_;
  int depth_ = 0;
  bool isInKernel_ = false;
  Activations activations_;
  Effects effects_;
};

} // namespace gradplan
