#include "runtime/memory/loss/cross_entropy.h"

#include "planner/trace/engine.h"
#include "runtime/memory/record/kernel_call.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/_log_softmax_backward_data.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/cross_entropy_loss_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/nll_loss.h>
#include <ATen/ops/nll_loss_backward.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

namespace gradplan {
namespace {

namespace compiler = torch::dynamo::autograd;
using torch::autograd::Edge;
using torch::autograd::SavedVariable;
using torch::autograd::variable_list;

constexpr int64_t kChunks = 32;

/// The loss of each row, for a few rows at a time.
std::vector<CrossEntropy> chunksOf(const CrossEntropy& call) {
  std::vector<CrossEntropy> chunks;
  const std::vector<at::Tensor> inputs = call.input.chunk(kChunks);
  const std::vector<at::Tensor> targets = call.target.chunk(kChunks);
  for (const auto& [input, target] : llvm::zip(inputs, targets))
    chunks.push_back(
        {input, target, call.weight, at::Reduction::None, call.ignoreIndex, call.smoothing});
  return chunks;
}

/// Of the input cast to `type`. It uses the kernels of torch's own backward, and is differentiable.
at::Tensor gradientOf(const CrossEntropy& call, at::ScalarType type, const at::Tensor& ofRows) {
  const at::Tensor logs = call.input.to(type).log_softmax(1);
  const at::Tensor weight = call.weight.defined() ? call.weight.to(type) : call.weight;
  const double smoothing = std::max(call.smoothing, 0.0);
  const at::Tensor ofLogs =
      at::nll_loss_backward((ofRows * (1 - smoothing)).to(type), logs, call.target, weight,
                            at::Reduction::None, call.ignoreIndex, logs.new_zeros({}));
  if (smoothing > 0) {
    const at::Tensor share = (ofRows * (smoothing / static_cast<double>(logs.size(1))))
                                 .masked_fill(call.target == call.ignoreIndex, 0)
                                 .unsqueeze(1);
    ofLogs.sub_(weight.defined() ? share * weight : share);
  }
  return at::_log_softmax_backward_data(ofLogs, logs, 1, type);
}

at::Tensor gradientInChunks(const CrossEntropy& call, const at::Tensor& ofRows,
                            at::ScalarType inputType, at::ScalarType resultType) {
  const at::Tensor result = at::empty(call.input.sizes(), call.input.options().dtype(resultType));
  const std::vector<at::Tensor> parts = result.chunk(kChunks);
  const std::vector<at::Tensor> ofChunks = ofRows.chunk(kChunks);
  for (const auto& [chunk, part, ofChunk] : llvm::zip(chunksOf(call), parts, ofChunks))
    part.copy_(gradientOf(chunk, inputType, ofChunk));
  return result;
}

/// The nodes from `edge` to a cast from half precision, if all before the cast only reshape.
std::vector<engine::Node*> pathToCast(const Edge& edge) {
  std::vector<engine::Node*> path{edge.function.get()};
  while (path.back() && engine::isReshape(*path.back()))
    path.push_back(path.back()->next_edge(0).function.get());
  if (!path.back() || !engine::isCast(*path.back()) || !path.back()->next_edge(0).is_valid())
    return {};
  const Edge& source = path.back()->next_edge(0);
  const auto& before = source.function->input_metadata(source.input_nr);
  const at::ScalarType type = before.dtype().toScalarType();
  const bool isWidened = (type == at::kHalf || type == at::kBFloat16) &&
                         before.device() == path.back()->input_metadata(0).device();
  return isWidened ? path : std::vector<engine::Node*>();
}

/// The backward of each row's loss. Its first edge leads to the input. If that is a cast of half
/// logits, a second leads straight to those, so that no gradient of the wide type need exist whole.
class ChunkedCrossEntropy : public engine::Node {
public:
  ChunkedCrossEntropy(const CrossEntropy& call, const at::Tensor& logits,
                      std::function<void()> beforeBackward)
      : Node(torch::autograd::collect_next_edges(call.input)), skipped_(pathToCast(next_edge(0))),
        beforeBackward_(std::move(beforeBackward)), geometry_(logits),
        target_(call.target, /*is_output=*/false), weight_(call.weight, /*is_output=*/false),
        inputType_(call.input.scalar_type()), ignoreIndex_(call.ignoreIndex),
        smoothing_(call.smoothing) {
    if (!skipped_.empty())
      add_next_edge(skipped_.back()->next_edge(0));
    // torch's loss does not save its input, so the script is free to overwrite that.
    const c10::Storage& storage = logits.storage();
    const auto guard = storage.resizable() ? Snapshot::Guard::Pointers : Snapshot::Guard::Copy;
    logits_ = Snapshot::Read(storage, guard, std::make_shared<std::atomic<uint64_t>>()).snapshot();
  }

  std::string name() const override { return "gradplan::ChunkedCrossEntropyBackward"; }

  void release_variables() override {
    const std::scoped_lock lock(mutex_);
    logits_ = nullptr;
    forCompiler_.reset();
    target_.reset_data();
    weight_.reset_data();
  }

  void compiled_args(compiler::CompiledNodeArgs& args) const override {
    args.collect(target_, /*is_output=*/false);
    args.collect(weight_, /*is_output=*/false);
    forCompiler_ = geometry_.over(Snapshot::Read(logits_).storage());
    args.collect(forCompiler_);
    args.collect(ignoreIndex_);
    args.collect(smoothing_);
    args.collect(inputType_);
  }

  // Compiled autograd calls the gradient as a function that it does not look into.
  variable_list apply_with_saved(const variable_list& gradients,
                                 compiler::SwapSavedVariables& saved) override {
    const auto forEachSaved = [&](auto visit) {
      visit(forCompiler_);
      visit(target_);
      visit(weight_);
    };
    forEachSaved([&](auto& tensor) { saved.before(tensor); });
    const auto gradient = [type = inputType_, ignoreIndex = ignoreIndex_, smoothing = smoothing_,
                           edges = num_outputs()](const variable_list& ofRows,
                                                  const std::vector<c10::IValue>& tensors) {
      const CrossEntropy call{tensors[0].toTensor(), tensors[1].toTensor(), tensors[2].toTensor(),
                              at::Reduction::None,   ignoreIndex,           smoothing};
      variable_list results(edges);
      results[0] = ofRows[0].defined() ? gradientInChunks(call, ofRows[0], type, type) : ofRows[0];
      return results;
    };
    const auto& python = compiler::getPyCompilerInterface();
    const std::string function = python->bind_function(
        saved.get_py_compiler(), "ChunkedCrossEntropy", gradient, {3, at::TensorType::get()},
        /*is_custom_function=*/true, /*is_traceable=*/false);
    variable_list results = python->call_function(
        saved.get_py_compiler(), "apply_functional", function, gradients,
        {forCompiler_, target_.unpack(), weight_.unpack()},
        compiler::IValuePacker<std::vector<std::optional<torch::autograd::InputMetadata>>>::pack(
            compiler::get_input_metadata(next_edges())));
    forEachSaved([&](auto& tensor) { saved.after(tensor); });
    return results;
  }

private:
  variable_list apply(variable_list&& gradients) override {
    const std::scoped_lock lock(mutex_);
    // Unpacking raises torch's errors, for a second backward and for a changed target.
    CrossEntropy call{{},           target_.unpack(), weight_.unpack(), at::Reduction::None,
                      ignoreIndex_, smoothing_};
    beforeBackward_();
    variable_list results(num_outputs());
    if (!gradients[0].defined())
      return results;
    const Snapshot::Read read(logits_);
    call.input = geometry_.over(read.storage());
    const c10::impl::ExcludeDispatchKeyGuard noAutocast(c10::autocast_dispatch_keyset);
    // `create_graph` keeps each temporary anyway, and a batched gradient fits no plain result.
    if (at::GradMode::is_enabled() || !isPlain(gradients[0])) {
      call.input = torch::autograd::make_variable(call.input.to(inputType_), next_edge(0));
      results[0] = gradientOf(call, inputType_, gradients[0]);
    } else if (skipped_.empty() || llvm::any_of(skipped_, engine::isObserved)) {
      results[0] = gradientInChunks(call, gradients[0], inputType_, inputType_);
    } else {
      const auto& source = next_edge(1).function->input_metadata(next_edge(1).input_nr);
      results[1] = gradientInChunks(call, gradients[0], inputType_, source.dtype().toScalarType())
                       .view_symint(source.shape_as_dim_vector());
    }
    return results;
  }

  /// The first edge keeps them alive.
  std::vector<engine::Node*> skipped_;
  std::function<void()> beforeBackward_;
  std::shared_ptr<Snapshot> logits_;
  Geometry geometry_;
  /// Compiled autograd knows a tensor by its address.
  mutable at::Tensor forCompiler_;
  SavedVariable target_;
  SavedVariable weight_;
  at::ScalarType inputType_;
  int64_t ignoreIndex_;
  double smoothing_;
};

at::Tensor reduceRows(const CrossEntropy& call, const at::Tensor& rows) {
  if (call.reduction == at::Reduction::None)
    return rows;
  const at::Tensor isIgnored = call.target == call.ignoreIndex;
  // As a loss of one class, so that the rows are added up as torch would have added them.
  if (call.reduction == at::Reduction::Sum || !call.weight.defined())
    return at::nll_loss(rows.neg().unsqueeze(1), isIgnored.to(at::kLong), {}, call.reduction,
                        /*ignore_index=*/1);
  const at::Tensor weights =
      call.weight.index_select(0, call.target.masked_fill(isIgnored, 0)).masked_fill(isIgnored, 0);
  const at::ScalarType wide = at::toOpMathType(rows.scalar_type());
  return (rows.sum(wide) / weights.sum(wide)).to(rows.scalar_type());
}

} // namespace

bool CrossEntropy::canRunInChunks() const {
  const auto isOrdinary = [&](const at::Tensor& tensor, int64_t dimensions) {
    return isPlain(tensor) && tensor.dim() == dimensions && tensor.device() == input.device() &&
           !torch::autograd::isFwGradDefined(tensor);
  };
  // Saving a slice would keep all of its storage alive.
  return isOrdinary(input, 2) && input.numel() >= kLeastChunkedLogits && input.size(0) >= kChunks &&
         input.requires_grad() && input.is_floating_point() &&
         input.storage().nbytes() <= 2 * input.nbytes() && isOrdinary(target, 1) &&
         target.scalar_type() == at::kLong && target.size(0) == input.size(0) &&
         (!weight.defined() ||
          (isOrdinary(weight, 1) && weight.size(0) == input.size(1) && !weight.requires_grad()));
}

at::Tensor CrossEntropy::runWhole() const {
  return at::native::cross_entropy_loss_symint(input, target, weight, reduction, ignoreIndex,
                                               smoothing);
}

at::Tensor CrossEntropy::runInChunks(const at::Tensor& logits,
                                     std::function<void()> beforeBackward) const {
  at::Tensor rows;
  {
    const at::NoGradGuard noGradients;
    std::vector<at::Tensor> parts;
    for (const CrossEntropy& chunk : chunksOf(*this))
      parts.push_back(chunk.runWhole());
    rows = at::cat(parts);
  }
  torch::autograd::set_history(
      rows, engine::makeNode<ChunkedCrossEntropy>(*this, logits, std::move(beforeBackward)));
  return reduceRows(*this, rows);
}

} // namespace gradplan
