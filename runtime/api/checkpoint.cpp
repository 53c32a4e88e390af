#include "gradplan/checkpoint.h"

#include "runtime/memory/budget.h"

#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/engine.h>

namespace gradplan {

/// A call that can be made again as it was.
struct RepeatableCall : torch::CustomClassHolder {
  RepeatableCall(std::function<Tensors(const Tensors&)> function, const Tensors& inputs)
      : function(std::move(function)), state(inputs) {}

  std::function<Tensors(const Tensors&)> function;
  AmbientState state;
};

/// Traces show this name.
struct Checkpoint : torch::autograd::Function<Checkpoint> {
  static Tensors forward(torch::autograd::AutogradContext* context, const c10::IValue& call,
                         const at::Tensor& /*anchor*/, at::TensorList inputs) {
    context->saved_data["call"] = call;
    context->save_for_backward(inputs.vec());
    context->set_materialize_grads(false);
    const c10::AutoFwGradMode asInPython(false); // How a wrapper tells this from `NoGradGuard`.
    Tensors outputs = static_cast<const RepeatableCall&>(*call.toCapsule()).function(inputs.vec());
    // Autograd hangs what we return from our node, and a function may return a parameter itself.
    for (at::Tensor& output : outputs)
      output = output.defined() ? output.detach() : output;
    return outputs;
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& gradients) {
    TORCH_CHECK(torch::autograd::Engine::get_default_engine().is_checkpoint_valid() &&
                    !at::GradMode::is_enabled(),
                "gradplan: only a plain backward() can go through checkpoint(), and not grad(), "
                "one with a list of inputs, or one that creates a graph");
    Tensors inputs = context->get_saved_variables();
    for (at::Tensor& input : inputs)
      input = input.detach().set_requires_grad(input.requires_grad());
    const auto capsule = context->saved_data["call"].toCapsule();
    const auto& call = static_cast<const RepeatableCall&>(*capsule);
    Tensors outputs;
    call.state.run([&] { outputs = call.function(inputs); });
    TORCH_CHECK(outputs.size() == gradients.size(),
                "gradplan: a checkpointed function returned another number of tensors in backward");

    Tensors roots;
    Tensors seeds;
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (gradients[i].defined() && outputs[i].requires_grad()) {
        roots.push_back(outputs[i]);
        seeds.push_back(gradients[i]);
      }
    }
    if (!roots.empty())
      torch::autograd::backward(roots, seeds);

    Tensors results(2); // None for the call or the anchor.
    for (const at::Tensor& input : inputs)
      results.push_back(input.grad());
    return results;
  }
};

Tensors checkpoint(std::function<Tensors(const Tensors&)> function, const Tensors& inputs) {
  TORCH_CHECK_VALUE(std::ranges::all_of(inputs, &at::Tensor::defined),
                    "gradplan: an input of checkpoint() is undefined; capture it instead");
  if (!at::GradMode::is_enabled())
    return function(inputs);
  if (const Budget* budget = Budget::Scope::current(); (budget || SegmentScope::isInCheckpoint()) &&
                                                       SegmentScope::canBegin() &&
                                                       !SegmentScope::hasOtherHooks()) {
    const SegmentScope segment(
        budget ? &budget->context() : nullptr, [function, inputs] { function(inputs); }, inputs,
        /*isReentrant=*/true);
    return function(inputs);
  }
  // Without an input that needs a gradient, autograd would never call backward.
  // It is on their device, as the engine joins the caller's stream only for a leaf that is there.
  const auto onDevice = std::ranges::find_if_not(inputs, &at::Tensor::is_cpu);
  const c10::Device device = onDevice == inputs.end() ? at::kCPU : onDevice->device();
  const at::Tensor anchor = at::empty({0}, at::device(device)).set_requires_grad(true);
  const auto call =
      c10::IValue::make_capsule(c10::make_intrusive<RepeatableCall>(std::move(function), inputs));
  return Checkpoint::apply(call, anchor, at::TensorList(inputs));
}

} // namespace gradplan
