// Instances of a class share their methods' graphs, so a copy of `forward` is inlined down to the
// chosen submodules, and each call of one becomes an operator of ours.

#include "gradplan/script.h"

#include "gradplan/checkpoint.h"
#include "planner/trace/archive.h"
#include "planner/trace/values.h"

#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/python/update_graph_executor_opt.h>
#include <torch/csrc/jit/runtime/custom_operator.h>
#include <torch/csrc/jit/runtime/graph_executor.h>
#include <torch/csrc/jit/runtime/interpreter.h>

#include <algorithm>
#include <fnmatch.h>
#include <set>

namespace gradplan {
namespace {

namespace jit = torch::jit;

/// Swaps the tensors in a value for the next of `tensors`.
c10::IValue withTensors(const c10::IValue& value, llvm::ArrayRef<at::Tensor>& tensors) {
  return mapTensors(value, [&](const at::Tensor& /*old*/) {
    return std::exchange(tensors, tensors.drop_front()).front();
  });
}

c10::IValue callCheckpointed(const std::string& method, const c10::IValue& arguments) {
  // Only the first call needs to say how its tensors were nested.
  c10::IValue result;
  at::Tensor placeholder = at::empty({0});
  const auto call = [method, arguments = mapTensors(arguments, [&](auto&) { return placeholder; }),
                     first = std::make_shared<c10::IValue*>(&result)](const Tensors& inputs) {
    const jit::GraphOptimizerEnabledGuard asWritten(false);
    llvm::ArrayRef<at::Tensor> rest = inputs;
    jit::Stack stack = withTensors(arguments, rest).toTupleRef().elements().vec();
    const c10::IValue output = stack.front().toObjectRef().type()->getMethod(method)(stack);
    if (c10::IValue* place = std::exchange(*first, nullptr))
      *place = output;
    return tensorsIn(output);
  };
  const Tensors outputs = checkpoint(call, tensorsIn(arguments));
  llvm::ArrayRef<at::Tensor> rest = outputs;
  return withTensors(result, rest);
}

jit::Operation makeOperation(const jit::Node* node) {
  return [method = node->s(jit::attr::name), count = node->inputs().size()](jit::Stack& stack) {
    const c10::IValue arguments = c10::ivalue::Tuple::create(jit::pop(stack, count));
    stack.push_back(callCheckpointed(method, arguments));
  };
}

c10::Symbol checkpointOperator() {
  static const c10::Symbol symbol = c10::Symbol::fromQualString("gradplan::checkpoint");
  static const jit::RegisterOperators registered(
      {jit::Operator(symbol, makeOperation, c10::AliasAnalysisKind::CONSERVATIVE)});
  return symbol;
}

/// `fnmatch` can keep `*` from crossing a slash, but not a dot.
bool matches(std::string pattern, std::string name) {
  std::ranges::replace(pattern, '.', '/');
  std::ranges::replace(name, '.', '/');
  return fnmatch(pattern.c_str(), name.c_str(), FNM_PATHNAME) == 0;
}

jit::GraphFunction* calleeOf(const jit::Node* node) {
  if (node->kind() == jit::prim::CallFunction)
    return jit::tryToGraphFunction(
        *node->input(0)->type()->expectRef<c10::FunctionType>().function());
  const auto owner = node->kind() == jit::prim::CallMethod
                         ? node->input(0)->type()->cast<c10::ClassType>()
                         : nullptr;
  return owner ? jit::tryToGraphFunction(owner->getMethod(node->s(jit::attr::name))) : nullptr;
}

/// Inlines all calls but those of the submodules that `keeps` names, and returns these.
std::vector<jit::Node*> inlineAllBut(jit::Graph& graph,
                                     llvm::function_ref<bool(const std::string&)> keeps) {
  std::vector<jit::Node*> kept;
  // Each sweep goes one level of calls deeper.
  for (std::vector<jit::Node*> calls{nullptr}; !calls.empty();) {
    calls.clear();
    kept.clear();
    forEachNode(graph.block(), [&](jit::Node* node) {
      if (!calleeOf(node))
        return;
      const std::string name = attributeName(node->input(0)).value_or("");
      (!name.empty() && keeps(name) ? kept : calls).push_back(node);
    });
    for (jit::Node* call : calls) {
      jit::GraphFunction* callee = calleeOf(call);
      if (call->kind() == jit::prim::CallFunction)
        call->removeInput(0);
      jit::inlineCallTo(call, callee, callee->graph().get());
    }
  }
  return kept;
}

template <typename... Kinds>
bool holds(const c10::TypePtr& type) {
  return (type->cast<Kinds>() || ...) || llvm::any_of(type->containedTypes(), holds<Kinds...>);
}

/// Gradients follow only the tensors that go in and come out, and backward runs the call again.
void requirePure(const jit::Node* call) {
  const auto refuseIf = [&](bool isImpure, const char* deed) {
    TORCH_CHECK_VALUE(!isImpure, "gradplan: cannot checkpoint '",
                      attributeName(call->input(0)).value_or(""), "', which ", deed);
  };
  const auto isObject = [](const jit::Value* value) {
    return holds<c10::ClassType, c10::InterfaceType>(value->type());
  };
  refuseIf(isObject(call->output()) || llvm::any_of(call->inputs().slice(1), isObject),
           "takes or returns an instance of a class");
  const auto& owner = call->input(0)->type()->expectRef<c10::ClassType>();
  forEachNode(owner.getMethod(call->s(jit::attr::name)), [&](jit::Node* node) {
    refuseIf(node->kind() == jit::prim::SetAttr && holds<c10::TensorType>(node->input(1)->type()),
             "keeps a tensor in an attribute");
    const c10::FunctionSchema* schema = node->maybeSchema();
    if (!schema || !schema->is_mutable() || node->inputs().empty())
      return;
    const jit::Value* target = node->input(0);
    refuseIf(!target->type()->cast<c10::TensorType>() &&
                 (target->node()->kind() == jit::prim::Param || attributeName(target)),
             "changes a list or dictionary that it did not make");
  });
}

} // namespace

CheckpointedScript::CheckpointedScript(const jit::Module& module,
                                       const std::vector<std::string>& patterns)
    : Module(module) {
  std::set<std::string> unmatched(patterns.begin(), patterns.end());
  const auto isChosen = [&](const std::string& name) {
    std::erase_if(unmatched, [&](auto& pattern) { return matches(pattern, name); });
    return llvm::any_of(patterns, [&](auto& pattern) { return matches(pattern, name); });
  };
  TORCH_CHECK_VALUE(find_method("forward"), "gradplan: the module has no forward method");
  const std::shared_ptr<jit::Graph> graph = get_method("forward").graph()->copy();
  const std::vector<jit::Node*> chosen = inlineAllBut(*graph, isChosen);
  TORCH_CHECK_VALUE(unmatched.empty(), "gradplan: the pattern '", *unmatched.begin(),
                    "' names no submodule that forward calls, outside those already checkpointed");
  for (jit::Node* call : chosen) {
    requirePure(call);
    jit::Node* ours = graph->create(checkpointOperator(), call->inputs());
    ours->s_(jit::attr::name, call->s(jit::attr::name))->insertBefore(call);
    call->output()->replaceAllUsesWith(ours->output()->copyMetadata(call->output()));
    call->destroy();
  }
  code_ = std::make_shared<jit::Code>(graph, "forward");
}

c10::IValue CheckpointedScript::forward(std::vector<c10::IValue> inputs) const {
  const jit::GraphOptimizerEnabledGuard asWritten(false);
  inputs.insert(inputs.begin(), _ivalue());
  get_method("forward").function().getSchema().checkAndNormalizeInputs(inputs);
  jit::InterpreterState(*code_).run(inputs);
  return inputs.front();
}

} // namespace gradplan
