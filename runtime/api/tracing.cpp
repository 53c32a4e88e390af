#include "gradplan/tracing.h"

#include "gradplan/script.h"
#include "passes/pricing.h"
#include "planner/cost/devices.h"
#include "planner/ir/error.h"
#include "planner/ir/text/graph_text.h"
#include "planner/trace/archive.h"
#include "planner/trace/profile/meta_device.h"
#include "planner/trace/step_tracer.h"

#include <llvm/ADT/StringExtras.h>
#include <torch/csrc/autograd/autograd.h>

namespace gradplan {
namespace {

Device deviceFor(const std::string& name, double flopsPerSecond) {
  TORCH_CHECK_VALUE(flopsPerSecond >= 1e6, "gradplan: the compute rate is too low");
  if (name.empty())
    return deviceWithRate(flopsPerSecond);
  auto device = parseDevice(name);
  TORCH_CHECK_VALUE(device, "gradplan: ", llvm::toString(device.takeError()));
  return *device;
}

Graph graphOf(StepTracer& tracer, const Device& device, llvm::ArrayRef<std::string> assumptions) {
  Graph graph = tracer.graph();
  graph.assumptions.insert(graph.assumptions.begin(), assumptions.begin(), assumptions.end());
  if (tracer.ranOnCpu() && !device.isCpu)
    graph.assumptions.emplace_back(
        "The step ran on the CPU, whose attention and dropout can keep more than a GPU's.");
  priceFor(graph, device);
  return graph;
}

/// Those that `scaled_dot_product_attention` ran, in words.
std::string attentionKernels(const Profile& profile) {
  std::vector<std::string> names;
  for (const auto& [part, name] : {std::pair("_flash_attention", "flash"),
                                   {"_efficient_attention", "memory-efficient"},
                                   {"_safe_softmax", "math"}}) {
    for (const Kernel& kernel : profile.kernels) {
      if (llvm::StringRef(kernel.site.name).contains(part) && !llvm::is_contained(names, name))
        names.emplace_back(name);
    }
  }
  return llvm::join(names, " and ");
}

std::vector<std::string> assumptionsOf(const torch::jit::Module& module, const ArchiveStep& step,
                                       llvm::ArrayRef<std::string> inputs) {
  std::vector assumptions{
      compose("The inputs are zeros of {0}, and the loss depends on every output.",
              llvm::join(inputs, ", ")),
      "An archive cannot carry the checkpoints that a model has in Python. " +
          (step.checkpoints.empty()
               ? "Name the submodules that the trainer will checkpoint with --checkpoint."
               : compose("The trainer checkpoints {0}.", llvm::join(step.checkpoints, ", ")))};
  for (const std::string& place : findDataDependence(module))
    assumptions.push_back(
        compose("Control flow depends on data at {0}, and goes as it does for zeros.",
                place.empty() ? "some line" : place));
  return assumptions;
}

void runStep(const CheckpointedScript& model, const std::vector<c10::IValue>& inputs, int forwards,
             StepTracer& tracer) {
  std::vector<at::Tensor> losses;
  for (int i = 0; i < forwards; ++i) {
    tracer.beginForward(tensorsIn(c10::ivalue::Tuple::create(inputs)));
    const std::vector<at::Tensor> outputs = tensorsIn(model.forward(inputs));
    tracer.endForward(outputs);
    for (const at::Tensor& output : outputs) {
      if (output.requires_grad())
        losses.push_back(output.sum());
    }
  }
  if (!losses.empty())
    torch::autograd::backward(losses);
}

} // namespace

struct StepTrace::State {
  State(const NamedTensors& parameters, const TraceOptions& options)
      : device(deviceFor(options.device, options.flopsPerSecond)),
        tracer(Model(parameters), options.buffers, device.isCpu) {
    if (options.metaActsAsDevice)
      meta.emplace(computeCapability(device));
  }

  Device device;
  StepTracer tracer;
  std::optional<MetaDevice> meta;
};

StepTrace::StepTrace(const NamedTensors& parameters, const TraceOptions& options)
    : state_(std::make_unique<State>(parameters, options)) {}

StepTrace::~StepTrace() = default;

void StepTrace::beginForwardOn(at::TensorList inputs) {
  state().tracer.beginForward(inputs);
}

void StepTrace::endForward(at::TensorList outputs) {
  state().tracer.endForward(outputs);
}

void StepTrace::enterModule(std::string name) {
  state().tracer.profiler().enterModule(std::move(name));
}

void StepTrace::leaveModule() {
  state().tracer.profiler().leaveModule();
}

size_t StepTrace::passes() const {
  return state().tracer.passes();
}

bool StepTrace::awaitsBackward() const {
  return state().tracer.awaitsBackward();
}

void StepTrace::close() {
  state_.reset();
}

StepTrace::State& StepTrace::state() const {
  TORCH_CHECK(state_, "gradplan: this trace is closed");
  return *state_;
}

std::string StepTrace::graph(const std::vector<std::string>& assumptions,
                             const JobSettings& settings) const {
  auto& [device, tracer, meta] = state();
  Graph graph = graphOf(tracer, device, assumptions);
  if (std::optional<Profile>& profile = graph.profile) {
    profile->attendsInBfloat16 = meta && meta->attendedInBfloat16() && !device.isCpu;
    for (const auto& [name, value, isDefault] : settings)
      profile->job.note({name, value, isDefault});
    if (const std::string kernels = attentionKernels(*profile); !kernels.empty())
      profile->job.note({"attention kernel", kernels});
  }
  return print(graph);
}

std::string traceArchive(const std::string& path, const ArchiveStep& step) {
  TORCH_CHECK_VALUE(step.forwards > 0 && step.batch > 0 && step.length > 0,
                    "gradplan: the forwards, the batch and its length must be positive");
  const CheckpointedScript model(loadArchive(path), step.checkpoints);
  const std::vector types =
      step.inputs.empty() ? std::vector{guessInput(model, step.batch, step.length)} : step.inputs;
  std::vector<c10::IValue> inputs(types.size());
  llvm::transform(types, inputs.begin(), makeInput);
  NamedTensors parameters;
  for (const auto& [name, tensor] : model.named_parameters())
    parameters.emplace_back(name, tensor);
  TORCH_CHECK_VALUE(llvm::any_of(parameters, [](auto& p) { return p.second.requires_grad(); }),
                    "gradplan: the archive has no trainable parameter");

  const Device device = deviceFor(step.device, step.flopsPerSecond);
  std::vector<at::Tensor> buffers;
  for (const at::Tensor& buffer : model.buffers())
    buffers.push_back(buffer);
  StepTracer tracer(Model(parameters), buffers, device.isCpu);
  const auto refuse = [&](llvm::StringRef error) {
    // The interpreter's traceback ends with the error itself.
    const llvm::StringRef last = error.trim().substr(error.trim().rfind('\n') + 1);
    TORCH_CHECK_VALUE(false, "gradplan: the archive raised on inputs of ", llvm::join(types, ", "),
                      " (--input gives others): ", last.str());
  };
  try {
    runStep(model, inputs, step.forwards, tracer);
  } catch (const c10::Error& error) {
    refuse(error.what_without_backtrace());
  } catch (const std::exception& error) {
    refuse(error.what());
  }
  Graph graph = graphOf(tracer, device, assumptionsOf(model, step, types));
  addSources(model, graph.parameters);
  return print(graph);
}

} // namespace gradplan
