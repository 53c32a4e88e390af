#include "runtime/memory/record/segment_scope.h"

#include "planner/trace/forward_tracer.h"
#include "planner/trace/profile/kernel_work.h"
#include "planner/trace/profile/meta_device.h"
#include "runtime/memory/virtual_hook.h"

#include <ATen/SavedTensorHooks.h>
#include <torch/library.h>

namespace gradplan {
namespace {

using torch::autograd::Engine;
using Hooks = std::unique_ptr<torch::autograd::SavedVariableHooks>;

thread_local std::shared_ptr<Recorder> recorder;

/// What a compiler runs while it traces is no part of the step.
bool isCompiling() {
  return at::SavedTensorDefaultHooks::get_tls_state().is_tracing;
}

// Only kernels are recorded. Compositions and autocast come back here with the calls they make.
void recordOperator(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                    torch::jit::Stack* stack) {
  const auto call = [&] {
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kRecordingKey),
                       stack);
  };
  const auto arguments = argumentsOf(op.schema(), *stack);
  Recorder* active = recorder && !isCompiling() ? recorder.get() : nullptr;
  // An assignment to `.data` is no operator, but makes this check first.
  if (active && op.schema().name() == "aten::_has_compatible_shallow_copy_type")
    active->noteAssignment(arguments[0].toTensor(), arguments[1].toTensor());
  if (!active || isComposite(op) || op.schema().name().starts_with("profiler::") ||
      (keys.has_any(c10::autocast_dispatch_keyset) && isCalledAgainByAutocast(op, arguments))) {
    call();
    return;
  }
  const c10::impl::ExcludeDispatchKeyGuard insideKernel(kRecordingKey);
  if (isView(op))
    call();
  else
    active->record(op, keys, *stack, call);
}

Hooks (*originalHooks)(Engine*) = nullptr;

Hooks makeHooks(Engine* engine) {
  if (Hooks hooks = isCompiling() ? nullptr : Rerun::hooks())
    return hooks;
  if (Hooks hooks = originalHooks(engine); hooks || !recorder || isCompiling())
    return hooks;
  return std::make_unique<SavedTensor>(
      [](const at::Tensor& tensor) { return recorder->save(tensor); });
}

void beginRecording(std::shared_ptr<Recorder> next) {
  recorder = std::move(next);
  c10::impl::tls_set_dispatch_key_included(kRecordingKey, true);
}

void endRecording() {
  c10::impl::tls_set_dispatch_key_included(kRecordingKey, false);
  std::exchange(recorder, nullptr)->finish();
}

/// A kernel or a dispatch mode that calls a block must not end the recording that it runs in.
bool isInsideKernel() {
  return c10::impl::tls_is_dispatch_key_excluded(kRecordingKey);
}

} // namespace

void SegmentScope::prepare() {
  static const bool kIsReady = [] {
    // Never destroyed: other threads may be inside the dispatcher when the process exits.
    static auto* const library =
        new torch::Library(torch::Library::IMPL, "_", kRecordingKey, __FILE__, __LINE__);
    library->fallback(torch::CppFunction::makeFromBoxedFunction<&recordOperator>());
    watchWrites();
    return hookVirtual(Engine::get_default_engine(), &Engine::get_default_saved_variable_hooks,
                       makeHooks, originalHooks);
  }();
  TORCH_CHECK(kIsReady, "gradplan: this system forbids the hook that a memory budget needs");
}

bool SegmentScope::canBegin() {
  return c10::GradMode::is_enabled() && (Rerun::isRunning() || !engine::currentTask()) &&
         at::SavedTensorDefaultHooks::is_enabled() && !isCompiling() &&
         !c10::impl::tls_is_dispatch_key_included(
             c10::DispatchKey::FuncTorchDynamicLayerFrontMode) &&
         !c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer) &&
         (Rerun::isRunning() || !isInsideKernel());
}

bool SegmentScope::hasOtherHooks() {
  return Rerun::isRunning() ? !Rerun::hooks()
                            : !at::SavedTensorDefaultHooks::get_tls_state().stack.empty();
}

bool SegmentScope::isInSegment() {
  return recorder || Rerun::isRunning();
}

bool SegmentScope::isInCheckpoint() {
  return (recorder && recorder->isCheckpoint()) || Rerun::isRunning();
}

bool SegmentScope::evictUnfinished(const MemoryTracker& tracker) {
  return recorder && recorder->belongsTo(tracker) && recorder->evictAll();
}

SegmentScope::SegmentScope(const RecordingContext& context, std::string name) {
  TORCH_INTERNAL_ASSERT(!isInSegment());
  beginRecording(std::make_shared<Recorder>(context, std::move(name), std::nullopt));
  recorder_ = recorder;
}

SegmentScope::SegmentScope(const RecordingContext* context, std::function<void()> function,
                           at::TensorList inputs, bool isReentrant)
    : isNested_(isInCheckpoint()) {
  if (Rerun::isRunning())
    return;
  if (isReentrant)
    ForwardTracer::noteRewritten();
  if (isNested_) {
    recorder->beginNested(inputs);
  } else {
    TORCH_INTERNAL_ASSERT(context);
    if (recorder)
      endRecording();
    beginRecording(std::make_shared<Recorder>(*context, "",
                                              Rerun(std::move(function), inputs, context->device)));
  }
  recorder_ = recorder;
}

void SegmentScope::end() noexcept {
  if (!recorder || std::exchange(recorder_, {}).lock() != recorder)
    return;
  if (isNested_)
    recorder->endNested();
  else
    endRecording();
}

} // namespace gradplan
