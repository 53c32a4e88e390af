#include "planner/trace/forward_tracer.h"

#include "planner/trace/engine.h"

#include <unordered_set>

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

/// The part of the autograd graph that some outputs lead to, from the node numbered `first` on.
struct Below {
  Below(at::TensorList outputs, uint64_t first) {
    for (const at::Tensor& output : outputs) {
      if (output.defined() && output.is_leaf())
        leaves.insert(output.unsafeGetTensorImpl());
      else if (output.defined())
        nodes.insert(output.grad_fn().get());
    }
    for (size_t next = 0; next < nodes.size(); ++next) {
      if (const Leaf leaf = engine::accumulatedLeaf(nodes[next]))
        leaves.insert(leaf);
      if (nodes[next]->sequence_nr() < first) {
        goesFurther = true;
        continue;
      }
      sequences.insert(nodes[next]->sequence_nr());
      for (const torch::autograd::Edge& edge : nodes[next]->next_edges()) {
        if (edge.function)
          nodes.insert(edge.function.get());
      }
    }
  }

  llvm::SetVector<const engine::Node*> nodes;
  std::unordered_set<uint64_t> sequences;
  Leaves leaves;
  bool goesFurther = false;
};

} // namespace

ForwardTracer::ForwardTracer(Clock clock) : clock_(std::move(clock)), begin_(clock_()) {
  const auto onStart = [](const at::RecordFunction& call) {
    for (ForwardTracer* tracer : tracers.open)
      tracer->enter(call);
    return std::unique_ptr<at::ObserverContext>();
  };
  const auto onEnd = [](const at::RecordFunction& call, at::ObserverContext* /*context*/) {
    for (ForwardTracer* tracer : tracers.open)
      tracer->leave(call);
  };
  if (tracers.open.empty())
    tracers.callback = at::addThreadLocalCallback(at::RecordFunctionCallback(onStart, onEnd)
                                                      .needsInputs(true)
                                                      .needsOutputs(true)
                                                      .scopes({at::RecordScope::FUNCTION}));
  tracers.open.push_back(this);
}

ForwardTracer::~ForwardTracer() {
  if (std::erase(tracers.open, this) > 0 && tracers.open.empty())
    at::removeCallback(tracers.callback);
}

void ForwardTracer::noteRewritten() {
  for (ForwardTracer* tracer : tracers.open)
    tracer->isRewritten_ = true;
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
    // torch's, DeepSpeed's, Megatron's and ours all have this in their names.
    const bool isInCheckpoint = openCall_ && !calls_.back().detached &&
                                llvm::StringRef(calls_.back().name).contains("Checkpoint");
    leaks_.beginOperator(call, isInCheckpoint ? std::optional(calls_.size() - 1) : std::nullopt);
    return;
  }
  // Of the records that are not operators, only a custom function has a sequence number.
  if (!openCall_ && gradientsOn && call.seqNr() >= 0) {
    openCall_ = &call;
    calls_.push_back({.name = call.name(),
                      .detached = llvm::none_of(call.inputs(), needsGradient),
                      .sequence = static_cast<uint64_t>(call.seqNr())});
    collectLeaves(call, calls_.back().reads);
  }
}

void ForwardTracer::leave(const at::RecordFunction& call) {
  if (openOperator_ == &call) {
    leaks_.endOperator(call);
    openOperator_ = nullptr;
  }
  if (openCall_ == &call)
    openCall_ = nullptr;
}

Forward ForwardTracer::build(const Model& model, at::TensorList outputs,
                             const Forward* previous) const {
  const Microseconds elapsed = clock_() - begin_;
  const Below below(outputs, previous ? firstSequence_ : 0);
  Forward forward{.reads = model.findAll(reads_.getArrayRef()),
                  .noGradReads = model.findAll(noGradReads_.getArrayRef()),
                  .reaches = model.findAll(below.leaves.getArrayRef()),
                  .duration = elapsed,
                  .rewritten = isRewritten_};
  if (previous && below.goesFurther)
    llvm::append_range(forward.reaches, previous->reaches);
  llvm::sort(forward.reaches);
  forward.reaches.erase(std::ranges::unique(forward.reaches).begin(), forward.reaches.end());
  for (size_t i = 0; i < calls_.size(); ++i) {
    const TracedCall& call = calls_[i];
    if (ParameterIds reads = model.findAll(call.reads.getArrayRef()); !reads.empty())
      forward.calls.push_back({call.name, call.detached, std::move(reads),
                               below.sequences.contains(call.sequence), leaks_.leaks(i)});
  }
  return forward;
}

} // namespace gradplan
