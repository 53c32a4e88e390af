// An operator takes the longest of its arithmetic, its memory traffic and its launch.

#include "planner/trace/clock.h"

#include "planner/trace/engine.h"
#include "planner/trace/values.h"

#include <llvm/ADT/StringSwitch.h>

namespace gradplan {
namespace {

/// Roughly as on data-centre GPUs.
constexpr double kFlopsPerByte = 100;
constexpr double kLaunchSeconds = 5e-6;

std::atomic<ShapeClock*> running = nullptr;

/// An operator that is running. Those that it calls add their arithmetic to the outermost.
struct Operator : at::ObserverContext {
  Operator* outer = nullptr;
  std::vector<at::Tensor> inputs;
  /// Its own formula covers whatever it calls.
  bool hasFormula = false;
  double flops = 0;
};
thread_local Operator* innermost = nullptr;

enum class Formula : uint8_t {
  None,
  Product,
  ProductWithBias,
  Convolution,
  ConvolutionBackward,
  Attention,
  AttentionBackward
};

Formula formulaFor(llvm::StringRef name) {
  name.consume_front("aten::");
  if (name.take_front(20) == "_scaled_dot_product_" && !name.contains("math"))
    return name.contains("backward") ? Formula::AttentionBackward : Formula::Attention;
  if (name == "mm" || name == "bmm" || name == "_grouped_mm")
    return Formula::Product;
  if (name == "addmm" || name == "baddbmm")
    return Formula::ProductWithBias;
  return llvm::StringSwitch<Formula>(name)
      .Case("convolution", Formula::Convolution)
      .Case("convolution_backward", Formula::ConvolutionBackward)
      .Default(Formula::None);
}

double elements(const at::Tensor& tensor) {
  return static_cast<double>(tensor.numel());
}

double extent(const at::Tensor& tensor, int64_t fromEnd) {
  const at::IntArrayRef sizes = tensor.sizes();
  return std::ssize(sizes) < fromEnd ? 1 : static_cast<double>(sizes.rbegin()[fromEnd - 1]);
}

double flopsOf(Formula formula, llvm::ArrayRef<at::Tensor> in, llvm::ArrayRef<at::Tensor> out) {
  const auto perFilter = [](const at::Tensor& weight) {
    return elements(weight) / std::max(extent(weight, weight.dim()), 1.0);
  };
  switch (formula) {
  case Formula::None:
    return 0;
  case Formula::Product:
    return 2 * elements(in[0]) * extent(in[1], 1);
  case Formula::ProductWithBias:
    return 2 * elements(in[1]) * extent(in[2], 1);
  case Formula::Convolution:
    return 2 * elements(out[0]) * perFilter(in[1]);
  case Formula::ConvolutionBackward:
    return 2 * elements(in[0]) * perFilter(in[2]) * (out.size() > 1 ? 2 : 1);
  case Formula::Attention:
    return 4 * elements(in[0]) * extent(in[1], 2);
  case Formula::AttentionBackward:
    return 10 * elements(in[1]) * extent(in[2], 2);
  }
  llvm_unreachable("unknown formula");
}

/// An expanded tensor is read only once.
double bytesOf(llvm::ArrayRef<at::Tensor> tensors) {
  double bytes = 0;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.has_storage())
      bytes += static_cast<double>(
          std::min<size_t>(tensor.numel() * tensor.itemsize(), tensor.storage().nbytes()));
  }
  return bytes;
}

/// Empty for an operator that runs no kernel, such as a view.
std::optional<double> trafficOf(llvm::StringRef name, llvm::ArrayRef<at::Tensor> in,
                                llvm::ArrayRef<at::Tensor> out) {
  const auto isAlias = [&](const at::Tensor& result) {
    return llvm::any_of(in, [&](const at::Tensor& input) {
      return result.has_storage() && input.has_storage() && result.is_alias_of(input);
    });
  };
  if (name.contains("empty") || (name.back() != '_' && llvm::all_of(out, isAlias)))
    return std::nullopt;
  const bool picksRows =
      name == "aten::embedding" || name.contains("index") || name == "aten::gather";
  return bytesOf(out) + bytesOf(picksRows ? out : in);
}

std::vector<at::Tensor> plainTensors(const auto& values) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& value : values)
    llvm::append_range(tensors, tensorsIn(value));
  std::erase_if(tensors, std::mem_fn(&at::Tensor::is_nested));
  return tensors;
}

} // namespace

ShapeClock::ShapeClock(double flopsPerSecond) : flopsPerSecond_(flopsPerSecond) {
  TORCH_CHECK_VALUE(flopsPerSecond >= 1e6, "gradplan: the compute rate is too low");
  ShapeClock* none = nullptr;
  TORCH_CHECK(running.compare_exchange_strong(none, this),
              "gradplan: another step is being traced");
  callback_ = at::addGlobalCallback(at::RecordFunctionCallback(onStart, onEnd)
                                        .needsInputs(true)
                                        .needsOutputs(true)
                                        .scopes({at::RecordScope::FUNCTION}));
}

ShapeClock::~ShapeClock() {
  at::removeCallback(callback_);
  running = nullptr;
}

std::unique_ptr<at::ObserverContext> ShapeClock::onStart(const at::RecordFunction& call) {
  if (!call.operator_name() || !llvm::StringRef(call.name()).contains("aten::") ||
      (innermost && innermost->hasFormula))
    return nullptr;
  auto entered = std::make_unique<Operator>();
  entered->outer = std::exchange(innermost, entered.get());
  entered->hasFormula = formulaFor(call.name()) != Formula::None;
  if (entered->hasFormula || !entered->outer)
    entered->inputs = plainTensors(call.inputs());
  return entered;
}

void ShapeClock::onEnd(const at::RecordFunction& call, at::ObserverContext* context) {
  auto* left = static_cast<Operator*>(context);
  if (!left)
    return;
  innermost = left->outer;
  const std::vector<at::Tensor> outputs = plainTensors(call.outputs());
  if (!outputs.empty()) // Or it threw.
    left->flops += flopsOf(formulaFor(call.name()), left->inputs, outputs);
  if (left->outer) {
    left->outer->flops += left->flops;
    return;
  }
  ShapeClock* clock = running;
  const std::optional<double> bytes = trafficOf(call.name(), left->inputs, outputs);
  if (!clock || !bytes)
    return;
  const double work = std::max(left->flops, *bytes * kFlopsPerByte);
  const double seconds = std::clamp(work / clock->flopsPerSecond_, kLaunchSeconds, 1e3);
  clock->nanoseconds_ += std::llround(seconds * 1e9);
}

} // namespace gradplan
