#include "runtime/torch/hooks.h"

#include "runtime/torch/coordinator.h"

namespace gradplan {
namespace {

using torch::autograd::variable_list;

template <typename Base>
class Hook : public Base {
public:
  Hook(const std::shared_ptr<Replica>& replica, ParameterId id) : replica_(replica), id_(id) {}

  static bool isOrphan(const std::unique_ptr<Base>& hook) {
    const auto* ours = dynamic_cast<const Hook*>(hook.get());
    return ours && ours->replica_.expired();
  }

  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& /*args*/) const override {
    TORCH_CHECK(replica_.expired(), "gradplan does not support compiled autograd; "
                                    "set torch._dynamo.config.compiled_autograd = False");
  }

protected:
  template <typename Act>
  void withReplica(Act act) const {
    if (const auto replica = replica_.lock(); replica && !Coordinator::isInherited(*replica)) {
      const auto lock = Coordinator::get().lock();
      act(*replica, id_);
    }
  }

private:
  std::weak_ptr<Replica> replica_;
  ParameterId id_;
};

struct BeforeAccumulating : Hook<torch::autograd::FunctionPreHook> {
  using Hook::Hook;

  variable_list operator()(const variable_list& gradients) override {
    withReplica([](Replica& replica, ParameterId id) {
      Coordinator::get().beforeContribution(replica, id);
    });
    return gradients;
  }
};

/// Runs after the trainer's `register_post_accumulate_grad_hook` hooks.
struct AfterAccumulating : Hook<torch::autograd::FunctionPostHook> {
  using Hook::Hook;

  variable_list operator()(const variable_list& outputs, const variable_list& gradients) override {
    const bool isDefined = !gradients.empty() && gradients.front().defined();
    withReplica([&](Replica& replica, ParameterId id) {
      Coordinator::get().afterContribution(replica, id, isDefined);
    });
    return outputs;
  }
};

class AfterDenseUse : public Hook<torch::autograd::FunctionPostHook> {
public:
  AfterDenseUse(const std::shared_ptr<Replica>& replica, ParameterId table, uint64_t task,
                size_t edge)
      : Hook(replica, table), task_(task), edge_(edge) {}

  variable_list operator()(const variable_list& outputs, const variable_list& /*inputs*/) override {
    // A retained graph keeps the hooks of its earlier runs.
    if (const engine::GraphTask* task = engine::currentTask(); task && task->id_ == task_) {
      withReplica([&](Replica& replica, ParameterId table) {
        Coordinator::get().afterDenseUse(replica, table, outputs[edge_]);
      });
    }
    return outputs;
  }

private:
  uint64_t task_;
  size_t edge_;
};

} // namespace

void hookDenseUses(const engine::GraphTask& task, const std::shared_ptr<Replica>& replica,
                   llvm::ArrayRef<ParameterId> tables) {
  for (const ParameterId table : tables) {
    const auto accumulator =
        torch::autograd::impl::try_get_grad_accumulator(replica->model().tensor(table));
    uint32_t missing = accumulator ? replica->progress().plannedContributions(table) : 0;
    // Dense uses lie near the loss, so this rarely sees more than a few nodes.
    llvm::SetVector<engine::Node*> queue(task.graph_roots_.begin(), task.graph_roots_.end());
    for (size_t next = 0; next < queue.size() && missing > 0; ++next) {
      engine::Node& node = *queue[next];
      for (size_t edge = 0; edge < node.num_outputs(); ++edge) {
        const engine::NodePtr& target = node.next_edge(edge).function;
        if (target == accumulator && !engine::rowsLookedUp(node)) {
          node.add_post_hook(std::make_unique<AfterDenseUse>(replica, table, task.id_, edge));
          missing -= missing > 0 ? 1 : 0;
        } else if (target) {
          queue.insert(target.get());
        }
      }
    }
  }
}

void AccumulatorHooks::refresh(const std::shared_ptr<Replica>& replica) {
  const Model& model = replica->model();
  accumulators_.resize(model.size());
  for (ParameterId id = 0; id < model.size(); ++id) {
    if (!model.tensor(id).requires_grad())
      continue;
    engine::NodePtr accumulator = torch::autograd::impl::grad_accumulator(model.tensor(id));
    if (accumulator == accumulators_[id])
      continue;
    std::erase_if(accumulator->pre_hooks(), BeforeAccumulating::isOrphan);
    std::erase_if(accumulator->post_hooks(), AfterAccumulating::isOrphan);
    accumulator->add_pre_hook(std::make_unique<BeforeAccumulating>(replica, id));
    accumulator->add_post_hook(std::make_unique<AfterAccumulating>(replica, id));
    accumulators_[id] = std::move(accumulator);
  }
}

ParameterIds AccumulatorHooks::targetsOf(const engine::GraphTask& task) const {
  ParameterIds ids;
  for (ParameterId id = 0; id < accumulators_.size(); ++id) {
    engine::Node* accumulator = accumulators_[id].get();
    if (accumulator && engine::contains(task, accumulator) &&
        (engine::runsWholeGraph(task) || engine::accumulatesInto(task, accumulator)))
      ids.push_back(id);
  }
  return ids;
}

bool AccumulatorHooks::mayRunIn(const engine::GraphTask& task) const {
  return engine::runsWholeGraph(task) || llvm::any_of(accumulators_, [&](const auto& accumulator) {
           return accumulator && engine::accumulatesInto(task, accumulator.get());
         });
}

} // namespace gradplan
