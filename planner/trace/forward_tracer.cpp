#include "planner/trace/forward_tracer.h"

#include <ATen/core/grad_mode.h>
#include <llvm/ADT/STLExtras.h>

namespace gradplan {
namespace {

/// A wrapper's forward can call another wrapper. One callback serves all the tracers of a thread.
struct ThreadTracers {
  std::vector<ForwardTracer*> open;
  at::CallbackHandle callback = at::INVALID_CALLBACK_HANDLE;
};
thread_local ThreadTracers tracers;

bool needsGradient(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined() && value.toTensor().requires_grad();
}

} // namespace

ForwardTracer::ForwardTracer() {
  if (tracers.open.empty())
    tracers.callback = at::addThreadLocalCallback(at::RecordFunctionCallback(onStart, onEnd)
                                                      .needsInputs(true)
                                                      .scopes({at::RecordScope::FUNCTION}));
  tracers.open.push_back(this);
}

ForwardTracer::~ForwardTracer() {
  const auto self = llvm::find(tracers.open, this);
  if (self == tracers.open.end())
    return;
  tracers.open.erase(self);
  if (tracers.open.empty())
    at::removeCallback(tracers.callback);
}

std::unique_ptr<at::ObserverContext> ForwardTracer::onStart(const at::RecordFunction& call) {
  for (ForwardTracer* tracer : tracers.open)
    tracer->enter(call);
  return nullptr;
}

void ForwardTracer::onEnd(const at::RecordFunction& call, at::ObserverContext* /*context*/) {
  for (ForwardTracer* tracer : tracers.open)
    tracer->leave(call);
}

void ForwardTracer::enter(const at::RecordFunction& call) {
  if (openOperator_)
    return;
  const bool gradientsOn = at::GradMode::is_enabled();
  if (call.operator_name()) {
    openOperator_ = &call;
    if (openCall_)
      collectLeaves(call, calls_.back().reads);
    else
      collectLeaves(call, gradientsOn ? reads_ : noGradReads_);
    return;
  }
  // Of the records that are not operators, only a custom function has a sequence number.
  if (!openCall_ && gradientsOn && call.seqNr() >= 0) {
    openCall_ = &call;
    calls_.push_back(
        {.name = call.name(), .detached = llvm::none_of(call.inputs(), needsGradient)});
    collectLeaves(call, calls_.back().reads);
  }
}

void ForwardTracer::leave(const at::RecordFunction& call) {
  if (openOperator_ == &call)
    openOperator_ = nullptr;
  if (openCall_ == &call)
    openCall_ = nullptr;
}

Forward ForwardTracer::build(const Model& model) const {
  const auto elapsed = std::chrono::steady_clock::now() - begin_;
  Forward forward{.reads = model.findAll(reads_.getArrayRef()),
                  .noGradReads = model.findAll(noGradReads_.getArrayRef()),
                  .duration = std::chrono::ceil<std::chrono::microseconds>(elapsed).count()};
  for (const TracedCall& call : calls_) {
    if (ParameterIds reads = model.findAll(call.reads.getArrayRef()); !reads.empty())
      forward.calls.push_back({call.name, call.detached, std::move(reads)});
  }
  return forward;
}

} // namespace gradplan
