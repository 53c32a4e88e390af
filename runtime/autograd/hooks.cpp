#include "runtime/autograd/hooks.h"

namespace gradplan {
namespace {

using torch::autograd::variable_list;

template <typename Base>
class Hook : public Base {
public:
  Hook(std::weak_ptr<ContributionListener> listener, ParameterId id)
      : listener_(std::move(listener)), id_(id) {}

  static bool isOrphan(const std::unique_ptr<Base>& hook) {
    const auto* ours = dynamic_cast<const Hook*>(hook.get());
    return ours && ours->listener_.expired();
  }

  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& /*args*/) const override {
    TORCH_CHECK(listener_.expired(), "gradplan does not support compiled autograd; "
                                     "set torch._dynamo.config.compiled_autograd = False");
  }

protected:
  void tell(auto event, const auto&... arguments) const {
    if (const auto listener = listener_.lock())
      (*listener.*event)(id_, arguments...);
  }

private:
  std::weak_ptr<ContributionListener> listener_;
  ParameterId id_;
};

struct BeforeAccumulating : Hook<torch::autograd::FunctionPreHook> {
  using Hook::Hook;

  variable_list operator()(const variable_list& gradients) override {
    tell(&ContributionListener::beforeContribution);
    return gradients;
  }
};

/// Runs after the trainer's `register_post_accumulate_grad_hook` hooks.
struct AfterAccumulating : Hook<torch::autograd::FunctionPostHook> {
  using Hook::Hook;

  variable_list operator()(const variable_list& outputs, const variable_list& gradients) override {
    tell(&ContributionListener::afterContribution,
         !gradients.empty() && gradients.front().defined());
    return outputs;
  }
};

class AfterDenseUse : public Hook<torch::autograd::FunctionPostHook> {
public:
  AfterDenseUse(std::weak_ptr<ContributionListener> listener, ParameterId table, uint64_t task,
                size_t edge)
      : Hook(std::move(listener), table), task_(task), edge_(edge) {}

  variable_list operator()(const variable_list& outputs, const variable_list& /*inputs*/) override {
    // A retained graph keeps the hooks of its earlier runs.
    if (const engine::GraphTask* task = engine::currentTask(); task && engine::idOf(*task) == task_)
      tell(&ContributionListener::afterDenseUse, outputs[edge_]);
    return outputs;
  }

private:
  uint64_t task_;
  size_t edge_;
};

} // namespace

void AccumulatorHooks::hookDenseUses(const engine::GraphTask& task, ParameterId table,
                                     uint32_t uses) const {
  const auto accumulator = torch::autograd::impl::try_get_grad_accumulator(model_.tensor(table));
  // Dense uses lie near the loss, so this rarely sees more than a few nodes.
  const c10::ArrayRef<engine::Node*> roots = engine::rootsOf(task);
  llvm::SetVector<engine::Node*> queue(roots.begin(), roots.end());
  for (size_t next = 0; accumulator && next < queue.size() && uses > 0; ++next) {
    engine::Node& node = *queue[next];
    for (size_t edge = 0; edge < node.num_outputs(); ++edge) {
      const engine::NodePtr& target = node.next_edge(edge).function;
      if (target == accumulator && !engine::rowsLookedUp(node)) {
        node.add_post_hook(
            std::make_unique<AfterDenseUse>(listener_, table, engine::idOf(task), edge));
        uses -= uses > 0 ? 1 : 0;
      } else if (target) {
        queue.insert(target.get());
      }
    }
  }
}

void AccumulatorHooks::refresh() {
  accumulators_.resize(model_.size());
  for (ParameterId id = 0; id < model_.size(); ++id) {
    if (!model_.tensor(id).requires_grad()) {
      if (accumulators_[id] && !engine::leafOf(*accumulators_[id]).is_same(model_.tensor(id)))
        accumulators_[id].reset(); // It would keep a deleted parameter alive.
      continue;
    }
    engine::NodePtr accumulator = torch::autograd::impl::grad_accumulator(model_.tensor(id));
    if (accumulator == accumulators_[id])
      continue;
    std::erase_if(accumulator->pre_hooks(), BeforeAccumulating::isOrphan);
    std::erase_if(accumulator->post_hooks(), AfterAccumulating::isOrphan);
    accumulator->add_pre_hook(std::make_unique<BeforeAccumulating>(listener_, id));
    accumulator->add_post_hook(std::make_unique<AfterAccumulating>(listener_, id));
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
