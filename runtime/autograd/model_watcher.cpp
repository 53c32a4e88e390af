#include "runtime/autograd/model_watcher.h"

#include "planner/ir/error.h"

#include <llvm/ADT/Sequence.h>

namespace gradplan {

ModelWatcher::ModelWatcher(const Model& model, Replica& replica,
                           std::weak_ptr<ContributionListener> listener, bool syncsUnwrapped)
    : model_(model), replica_(replica), participant_(replica.participant),
      syncsUnwrapped_(syncsUnwrapped), hooks_(model, std::move(listener)) {}

void ModelWatcher::connect(uint64_t serial) {
  serial_ = serial;
  hooks_.refresh();
}

std::shared_ptr<DeviceStopwatch> ModelWatcher::startTiming() const {
  return replica_.plans.wantsTimes() ? std::make_shared<DeviceStopwatch>(model_.device()) : nullptr;
}

void ModelWatcher::logForward(LoggedForward forward) {
  participant_.noteForward(forward.syncs);
  // One rank alone may differentiate a frozen model by its input, for which DDP sends nothing.
  const auto isTrainable = [&](ParameterId id) { return model_.tensor(id).requires_grad(); };
  if (!forward.syncs || llvm::any_of(llvm::seq<ParameterId>(0, model_.size()), isTrainable))
    forwards_.add(std::move(forward));
}

bool ModelWatcher::awaitsForward() const {
  return !participant_.syncs() && (participant_.isArmed() || !forwards_.empty());
}

void ModelWatcher::beginPass(const engine::GraphTask& task, bool createsGraph) {
  pass_.createsGraph = createsGraph;
  hooks_.refresh();
  Progress& progress = replica_.reducer.progress();
  progress.beginRound();
  participant_.beginPass(*this, hooks_.mayRunIn(task));
  if (participant_.role() == Role::Excluded) {
    forwards_.noteUse(task);
    return;
  }
  const bool revisits = forwards_.revisits(task);
  claimForwards(task);
  if (participant_.role() == Role::Unfed) {
    pass_.revisited = revisits;
    pass_.targets = hooks_.targetsOf(task);
  }
  if (!participant_.syncs() && pass_.targets.empty())
    return;
  for (ParameterId id = 0; id < model_.size(); ++id) {
    if (progress.isSplit(id))
      hooks_.hookDenseUses(task, id, progress.plannedContributions(id));
  }
}

void ModelWatcher::claimForwards(const engine::GraphTask& task) {
  if (participant_.role() == Role::Excluded)
    return;
  for (LoggedForward& forward : forwards_.claim(task, replica_.plans.wantsTrace())) {
    participant_.feed(forward.syncs);
    pass_.feeding.push_back(std::move(forward));
  }
}

// A parameter in several wrappers answers to one whose forward feeds the pass, or else to the
// newest. So a wrapper that has been replaced, but not yet collected, never starts a round.
bool ModelWatcher::reachesOwnParameter(All watchers) const {
  const auto isOurs = [&](ParameterId id) {
    return llvm::none_of(watchers, [&](const ModelWatcher* other) {
      const Role role = other->participant_.role();
      return (role == Role::Synced || role == Role::Local || other->serial_ > serial_) &&
             other->model_.find(model_.tensor(id));
    });
  };
  return pass_.revisited || llvm::any_of(pass_.targets, isOurs) ||
         llvm::any_of(participant_.pass.reached, isOurs);
}

void ModelWatcher::claimIfArmed(All watchers) {
  participant_.claimIfArmed([&] { return reachesOwnParameter(watchers); });
}

void ModelWatcher::claimUnfed(All watchers) {
  participant_.claimUnfed([&] { return reachesOwnParameter(watchers); },
                          syncsUnwrapped_ && isConnected());
}

bool ModelWatcher::isInvolved() const {
  return participant_.syncs() || participant_.role() == Role::Local || pass_.revisited ||
         !pass_.targets.empty() || !participant_.pass.reached.empty();
}

void ModelWatcher::beginTrace(const BackwardTracer& tracer) {
  pass_.tracer = &tracer;
  for (ParameterId id = 0; id < model_.size(); ++id) {
    const GradientState gradient = replica_.reducer.gradients().inspect(id);
    if (gradient.layout != GradientState::Layout::Missing && gradient.hasChanged)
      pass_.carried.push_back({id, gradient.layout == GradientState::Layout::Sparse});
  }
}

void ModelWatcher::afterContribution(ParameterId id, bool adds, bool wasStepped) {
  if (Progress& progress = replica_.reducer.progress(); !progress.isSplit(id))
    progress.contribute(id);
  if (pass_.time && replica_.plans.timesCompletionOf(id))
    pass_.time->lap(id);
  weights_.after(id, model_.tensor(id));
  if (adds && participant_.reach(id) && wasStepped)
    pass_.stepped = id;
}

void ModelWatcher::endBackward() {
  if (pass_.time)
    pass_.time->stop();
  if (const auto changed = weights_.takeChanged())
    pass_.stepped = changed;
  // A round that no forward feeds stands for the one that armed it.
  if (participant_.role() == Role::Synced)
    participant_.pass.hasLeftForward =
        forwards_.takeLeftovers() > (pass_.feeding.empty() ? 1U : 0U);
}

void ModelWatcher::requireSupported() const {
  TORCH_CHECK(!pass_.createsGraph,
              "gradplan: backward(create_graph=True) is not supported, because the average over "
              "ranks would not be part of the graph. Use torch.autograd.grad, or no_sync().");
  std::optional<ParameterId> stepped = pass_.stepped;
  for (const ParameterId id : participant_.pass.reached) {
    using Layout = GradientState::Layout;
    // Inspecting costs more, and a plain gradient needs none.
    const at::Tensor& gradient = model_.tensor(id).mutable_grad();
    const Layout layout = gradient.defined() && gradient.layout() == at::kStrided
                              ? Layout::Dense
                              : replica_.reducer.gradients().inspect(id).layout;
    if (layout == Layout::Missing) {
      stepped = id;
    } else if (layout == Layout::Unsupported || dtypeOf(model_.tensor(id)) == DType::Opaque) {
      throw std::runtime_error(compose(
          "gradplan: cannot average a gradient of the type or layout of '{0}'", model_.name(id)));
    }
  }
  if (stepped) {
    throw std::runtime_error(
        compose("gradplan: a hook stepped '{0}' or cleared its gradient during backward, before "
                "the ranks had averaged it. Step the optimizer after backward() returns",
                model_.name(*stepped)));
  }
}

Graph ModelWatcher::trace() const {
  Graph graph{.parameters = model_.describe(), .carried = pass_.carried};
  llvm::SmallVector<engine::NodeRange> nodes;
  for (const LoggedForward& forward : pass_.feeding) {
    graph.forwards.push_back(forward.trace);
    nodes.push_back(forward.nodes);
  }
  pass_.tracer->build(model_, nodes, graph);
  return graph;
}

TimedStep ModelWatcher::times() const {
  TimedStep step{.backward = pass_.time};
  for (const LoggedForward& forward : pass_.feeding) {
    if (forward.time)
      step.forwards.push_back(forward.time);
  }
  return step;
}

} // namespace gradplan
