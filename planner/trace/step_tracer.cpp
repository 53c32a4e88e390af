#include "planner/trace/step_tracer.h"

#include "planner/ir/error.h"

#include <pthread.h>

namespace gradplan {
namespace {

// A graph on several devices runs on several of the engine's threads.
// They can need the GIL under this lock, so nobody may ask for it while holding the GIL.
std::mutex tracingMutex;
StepTracer* tracing = nullptr;

void forgetParentsTracer() {
  std::construct_at(&tracingMutex);
  tracing = nullptr;
}

} // namespace

StepTracer::StepTracer(Model model, double flopsPerSecond)
    : model_(std::move(model)), clock_(flopsPerSecond),
      watch_(at::addGlobalCallback(at::RecordFunctionCallback(onBackwardNode)
                                       .scopes({at::RecordScope::BACKWARD_FUNCTION}))) {
  [[maybe_unused]] static const int once = pthread_atfork(nullptr, nullptr, forgetParentsTracer);
  const std::scoped_lock lock(tracingMutex);
  tracing = this;
}

StepTracer::~StepTracer() {
  const std::scoped_lock lock(tracingMutex);
  tracing = nullptr;
  at::removeCallback(watch_);
}

Clock StepTracer::clock() const {
  return [this] { return clock_.now(); };
}

void StepTracer::beginForward() {
  if (openForwards_++ > 0 || engine::currentTask())
    return;
  // Under a reentrant checkpoint the model creates no nodes. The checkpoint's own stands for them.
  const bool isCheckpointed = engine::isInCustomForward();
  if (!isCheckpointed && !at::GradMode::is_enabled())
    return;
  forwards_.push_back(
      {isCheckpointed ? engine::NodeRange::latest() : engine::NodeRange::startingNow()});
  forwardTracer_.emplace(clock());
  awaitsBackward_ = true;
}

void StepTracer::endForward(at::TensorList outputs) {
  if (--openForwards_ > 0 || !forwardTracer_)
    return;
  forwards_.back().nodes.endNow();
  forwards_.back().trace = forwardTracer_->build(model_, outputs);
  forwardTracer_.reset();
}

std::unique_ptr<at::ObserverContext>
StepTracer::onBackwardNode(const at::RecordFunction& /*call*/) {
  const engine::GraphTask* task = engine::currentTask();
  const std::scoped_lock lock(tracingMutex);
  if (tracing && task && engine::isOutermost(*task) && tracing->pass_ != engine::idOf(*task))
    tracing->beginPass(*task);
  return nullptr;
}

void StepTracer::beginPass(const engine::GraphTask& task) {
  pass_ = engine::idOf(task);
  Graph graph;
  for (ParameterId id = 0; id < model_.size(); ++id) {
    if (const at::Tensor& gradient = model_.tensor(id).grad(); gradient.defined())
      graph.carried.push_back({id, gradient.is_sparse()});
  }
  std::vector<engine::NodeRange> feeding;
  for (MarkedForward& forward : forwards_) {
    bool feeds = false;
    engine::forEachNode(task, [&](const engine::Node& node) {
      feeds = feeds || (forward.nodes.holds(node) && !engine::isCastOfLeaf(node));
    });
    if (feeds) {
      feeding.push_back(forward.nodes);
      graph.forwards.push_back(forward.trace);
      forward.trace.differentiated |= !engine::runsWholeGraph(task);
    }
  }
  backwardTracer_.emplace(clock());
  torch::autograd::Engine::get_default_engine().queue_callback(
      [this, graph = std::move(graph), feeding = std::move(feeding)] { endPass(graph, feeding); });
}

void StepTracer::endPass(Graph graph, llvm::ArrayRef<engine::NodeRange> forwards) {
  TORCH_INTERNAL_ASSERT(backwardTracer_.has_value());
  backwardTracer_->stop();
  graph.parameters = model_.describe();
  backwardTracer_->build(model_, forwards, graph);
  backwardTracer_.reset();
  bool reachesModel = false;
  walk(graph.backward,
       [&](const Op& op, Place) { reachesModel |= op.as<Accumulate>() != nullptr; });
  if (!reachesModel)
    return;
  passes_ += 1;
  awaitsBackward_ = false;
  graph_ = std::move(graph);
}

Graph StepTracer::graph() const {
  if (graph_) {
    Graph graph = *graph_;
    if (passes_ > 1)
      graph.assumptions.push_back(
          compose("Of the step's {0} backward passes, only the last syncs.", passes_));
    return graph;
  }
  // What the forwards read can still say why.
  TORCH_CHECK_VALUE(!forwards_.empty(),
                    "gradplan: the step neither ran the model with gradients on, nor reached one "
                    "of its parameters in a backward pass");
  Graph graph{.parameters = model_.describe()};
  for (const MarkedForward& forward : forwards_)
    graph.forwards.push_back(forward.trace);
  return graph;
}

} // namespace gradplan
