#include "planner/trace/script_graph.h"

#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/passes/inliner.h>

namespace gradplan {
namespace {

namespace jit = torch::jit;

jit::GraphFunction* calleeOf(const jit::Node* node) {
  if (node->kind() == jit::prim::CallFunction)
    return jit::tryToGraphFunction(
        *node->input(0)->type()->expectRef<c10::FunctionType>().function());
  const auto owner = node->kind() == jit::prim::CallMethod
                         ? node->input(0)->type()->cast<c10::ClassType>()
                         : nullptr;
  return owner ? jit::tryToGraphFunction(owner->getMethod(node->s(jit::attr::name))) : nullptr;
}

} // namespace

std::optional<std::string> attributeName(const jit::Value* value) {
  const jit::Node* node = value->node();
  if (value == value->owningGraph()->inputs().front())
    return "";
  if (node->kind() != jit::prim::GetAttr)
    return std::nullopt;
  const std::optional<std::string> owner = attributeName(node->input(0));
  if (!owner)
    return std::nullopt;
  return (owner->empty() ? "" : *owner + '.') + node->s(jit::attr::name);
}

void forEachNode(jit::Block* block, llvm::function_ref<void(jit::Node*)> visit) {
  for (jit::Node* node : block->nodes()) {
    visit(node);
    for (jit::Block* inner : node->blocks())
      forEachNode(inner, visit);
  }
}

std::shared_ptr<jit::Graph> inlinedCopy(jit::Function& function) {
  std::shared_ptr<jit::Graph> graph = jit::toGraphFunction(function).graph()->copy();
  jit::Inline(*graph);
  return graph;
}

InlinedForward inlineForward(const jit::Module& module,
                             llvm::function_ref<bool(const std::string&)> keeps) {
  TORCH_CHECK_VALUE(module.find_method("forward"), "gradplan: the module has no forward method");
  InlinedForward result{.graph = module.get_method("forward").graph()->copy()};
  // Each sweep goes one level of calls deeper.
  for (std::vector<jit::Node*> calls{nullptr}; !calls.empty();) {
    calls.clear();
    result.keptCalls.clear();
    forEachNode(result.graph->block(), [&](jit::Node* node) {
      if (!calleeOf(node))
        return;
      const std::string name = attributeName(node->input(0)).value_or("");
      (!name.empty() && keeps(name) ? result.keptCalls : calls).push_back(node);
    });
    for (jit::Node* call : calls) {
      jit::GraphFunction* callee = calleeOf(call);
      if (call->kind() == jit::prim::CallFunction)
        call->removeInput(0);
      jit::inlineCallTo(call, callee, callee->graph().get());
    }
  }
  return result;
}

} // namespace gradplan
