#include "planner/trace/step_tracer.h"

#include "planner/ir/error.h"

namespace gradplan {

StepTracer::StepTracer(Model model, at::TensorList buffers, bool asCpu)
    : model_(std::move(model)), profiler_(model_, buffers, asCpu) {
  active_.listen(
      at::RecordFunctionCallback(onBackwardNode).scopes({at::RecordScope::BACKWARD_FUNCTION}));
}

void StepTracer::beginForward(at::TensorList inputs) {
  if (openForwards_++ > 0 || engine::currentTask())
    return;
  // Under a reentrant checkpoint the model creates no nodes. The checkpoint's own stands for them.
  const bool isCheckpointed = engine::isInCustomForward();
  if (!isCheckpointed && !at::GradMode::is_enabled())
    return;
  forwards_.push_back(
      {isCheckpointed ? engine::NodeRange::latest() : engine::NodeRange::startingNow(),
       profiler_.kernels()});
  countBatch(inputs);
  forwardTracer_.emplace(clock_);
  awaitsBackward_ = true;
}

void StepTracer::endForward(at::TensorList outputs) {
  if (--openForwards_ > 0 || !forwardTracer_)
    return;
  MarkedForward& forward = forwards_.back();
  forward.nodes.endNow();
  forward.trace = forwardTracer_->build(model_, outputs);
  forward.trace.firstKernel = forward.firstKernel;
  forwardTracer_.reset();
}

// Tokens are integers. Beside an input of another type, a mere list of them is taken for classes.
void StepTracer::countBatch(at::TensorList inputs) {
  if (inputs.empty() || inputs.front().dim() == 0 || inputs.front().is_nested())
    return;
  if (forwards_.size() == 1)
    batch_.samples = inputs.front().size(0);
  const auto* tokens = llvm::find_if(inputs, [&](const at::Tensor& input) {
    return (input.scalar_type() == at::kLong || input.scalar_type() == at::kInt) &&
           (input.is_same(inputs.front()) || input.dim() > 1);
  });
  batch_.tokens += tokens == inputs.end() ? 0 : tokens->numel();
}

void StepTracer::addProfile(Graph& graph, uint32_t backwardAt) {
  Profile profile = profiler_.profile();
  profile.job.batch = batch_;
  profile.backwardAt = backwardAt;
  graph.profile = std::move(profile);
}

std::unique_ptr<at::ObserverContext>
StepTracer::onBackwardNode(const at::RecordFunction& /*call*/) {
  const engine::GraphTask* task = engine::currentTask();
  const std::scoped_lock lock(Active::mutex);
  StepTracer* tracing = Active::current;
  if (tracing && task && engine::isOutermost(*task) && tracing->pass_ != engine::idOf(*task))
    tracing->beginPass(*task);
  return nullptr;
}

void StepTracer::beginPass(const engine::GraphTask& task) {
  pass_ = engine::idOf(task);
  passAt_ = profiler_.kernels();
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
  backwardTracer_.emplace(clock_);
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
  addProfile(graph, passAt_);
  graph_ = std::move(graph);
}

Graph StepTracer::graph() {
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
  addProfile(graph, profiler_.kernels());
  return graph;
}

} // namespace gradplan
