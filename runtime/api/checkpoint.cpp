#include "gradplan/checkpoint.h"

#include "runtime/memory/reentrant_call.h"

#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/engine.h>

namespace gradplan {
namespace {

/// What a function's result depends on besides its inputs, on one device.
class DeviceState {
public:
  explicit DeviceState(c10::Device device)
      : device_(device), autocasts_(at::autocast::is_autocast_enabled(device.type())),
        autocastType_(at::autocast::get_autocast_dtype(device.type())) {
    at::Generator generator = at::globalContext().defaultGenerator(device_);
    const std::scoped_lock lock(generator.mutex());
    random_ = generator.get_state();
  }

  c10::Device device() const { return device_; }

  void restore() const {
    at::autocast::set_autocast_enabled(device_.type(), autocasts_);
    at::autocast::set_autocast_dtype(device_.type(), autocastType_);
    at::Generator generator = at::globalContext().defaultGenerator(device_);
    const std::scoped_lock lock(generator.mutex());
    generator.set_state(random_);
  }

private:
  c10::Device device_;
  bool autocasts_;
  at::ScalarType autocastType_;
  at::Tensor random_;
};

/// A call that can be made again as it was.
class Replay : public torch::CustomClassHolder {
public:
  Replay(std::function<Tensors(const Tensors&)> function, const Tensors& inputs)
      : function_(std::move(function)) {
    note(at::kCPU);
    for (const at::Tensor& input : inputs) {
      if (input.defined() && !input.is_meta())
        note(input.device());
    }
    // Calls of one function are told apart by their order.
    if (Budget* budget = Budget::Scope::current(); budget && budget->admitsSegment())
      call_ = std::make_unique<ReentrantCall>(
          *budget, SegmentId{static_cast<int64_t>(function_.target_type().hash_code())}, inputs);
  }

  Tensors first(const Tensors& inputs) const {
    return call_ ? call_->forward([&] { return function_(inputs); }, inputs) : function_(inputs);
  }

  Tensors again(const Tensors& inputs) const {
    std::vector<DeviceState> present;
    for (const DeviceState& past : states_) {
      present.emplace_back(past.device());
      past.restore();
    }
    // A cast that autocast has cached would tie this graph to another.
    const bool caches = at::autocast::is_autocast_cache_enabled();
    at::autocast::set_autocast_cache_enabled(false);
    const auto back = llvm::make_scope_exit([&] {
      at::autocast::set_autocast_cache_enabled(caches);
      llvm::for_each(llvm::reverse(present), std::mem_fn(&DeviceState::restore));
    });
    const at::AutoGradMode recording(true);
    return call_ ? call_->backward([&] { return function_(inputs); }, inputs) : function_(inputs);
  }

private:
  void note(c10::Device device) {
    if (std::ranges::find(states_, device, &DeviceState::device) == states_.end())
      states_.emplace_back(device);
  }

  std::function<Tensors(const Tensors&)> function_;
  std::vector<DeviceState> states_;
  std::unique_ptr<ReentrantCall> call_;
};

} // namespace

/// Traces show this name, so it is outside the unnamed namespace.
struct Checkpoint : torch::autograd::Function<Checkpoint> {
  static Tensors forward(torch::autograd::AutogradContext* context, const c10::IValue& replay,
                         const at::Tensor& /*anchor*/, at::TensorList inputs) {
    context->saved_data["replay"] = replay;
    context->save_for_backward(inputs.vec());
    context->set_materialize_grads(false);
    const c10::AutoFwGradMode asInPython(false); // How a wrapper tells this from `NoGradGuard`.
    Tensors outputs = static_cast<const Replay&>(*replay.toCapsule()).first(inputs.vec());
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
    const Tensors outputs =
        static_cast<const Replay&>(*context->saved_data["replay"].toCapsule()).again(inputs);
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

    Tensors results(2); // None for the replay or the anchor.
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
  // Without an input that needs a gradient, autograd would never call backward.
  // It is on their device, as the engine joins the caller's stream only for a leaf that is there.
  const auto onDevice = std::ranges::find_if_not(inputs, &at::Tensor::is_cpu);
  const c10::Device device = onDevice == inputs.end() ? at::kCPU : onDevice->device();
  const at::Tensor anchor = at::empty({0}, at::device(device)).set_requires_grad(true);
  const auto replay =
      c10::IValue::make_capsule(c10::make_intrusive<Replay>(std::move(function), inputs));
  return Checkpoint::apply(replay, anchor, at::TensorList(inputs));
}

} // namespace gradplan
