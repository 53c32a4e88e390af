#include "planner/trace/archive.h"

#include "planner/ir/error.h"

#include <ATen/ops/zeros.h>
#include <llvm/ADT/StringExtras.h>
#include <llvm/ADT/StringMap.h>
#include <llvm/Support/FileSystem.h>
#include <llvm/Support/Path.h>
#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/serialization/import.h>

#include <set>

namespace gradplan {
namespace {

namespace jit = torch::jit;

constexpr int64_t kImageSide = 224;

constexpr std::array<std::pair<llvm::StringLiteral, at::ScalarType>, 8> kInputTypes{
    {{"f16", at::kHalf},
     {"bf16", at::kBFloat16},
     {"f32", at::kFloat},
     {"f64", at::kDouble},
     {"u8", at::kByte},
     {"i32", at::kInt},
     {"i64", at::kLong},
     {"bool", at::kBool}}};

/// The innermost call that is not in torch's own code.
std::string placeOf(const jit::Node* node) {
  std::vector ranges{node->sourceRange()};
  if (const auto stack = node->callstack()) {
    const auto calls = (*stack)->vec();
    for (const auto& call : llvm::reverse(calls))
      ranges.push_back(std::get<jit::SourceRange>(call));
  }
  for (const jit::SourceRange& range : ranges) {
    // A range is in the archive's own code, which remembers what it was made from.
    const auto place = range.findSourceRangeThatGenerated().value_or(range).file_line_col();
    if (place && !llvm::StringRef(std::get<0>(*place)).contains("/torch/nn/"))
      return compose("{0}:{1}", llvm::sys::path::filename(std::get<0>(*place)),
                     std::get<1>(*place));
  }
  return "";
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

void forEachNode(jit::Function& function, llvm::function_ref<void(jit::Node*)> visit) {
  const std::shared_ptr<jit::Graph> graph = jit::toGraphFunction(function).graph()->copy();
  jit::Inline(*graph);
  forEachNode(graph->block(), visit);
}

jit::Module loadArchive(const std::string& path) {
  TORCH_CHECK_VALUE(llvm::sys::fs::is_regular_file(path), "gradplan: there is no file '", path,
                    "'");
  try {
    jit::Module module = jit::load(path, at::kCPU);
    module.train();
    return module;
  } catch (const std::exception& error) {
    const llvm::StringRef reason = error.what();
    const bool isOtherFile = reason.contains("PytorchStreamReader");
    TORCH_CHECK_VALUE(false, "gradplan: '", path, "' is not a TorchScript archive",
                      isOtherFile
                          ? ", as torch.jit.save writes"
                          : " that this torch can load: " + reason.trim().split('\n').first.str());
  }
}

at::Tensor makeInput(llvm::StringRef type) {
  auto [dtype, extents] = type.split('[');
  const auto* known =
      llvm::find_if(kInputTypes, [name = dtype](auto& t) { return t.first == name; });
  bool isValid = known != kInputTypes.end() && extents.consume_back("]");
  std::vector<int64_t> shape;
  if (!extents.empty()) {
    for (const llvm::StringRef extent : llvm::split(extents, ','))
      isValid &= llvm::to_integer(extent.trim(), shape.emplace_back(), 10) && shape.back() > 0;
  }
  TORCH_CHECK_VALUE(isValid, "gradplan: '", type.str(),
                    "' is not an input such as f32[4,16] or i64[4,128]");
  return at::zeros(shape, known->second);
}

std::string guessInput(const jit::Module& module, int64_t batch, int64_t length) {
  llvm::StringMap<at::Tensor> weights;
  for (const auto& [name, tensor] : module.named_parameters())
    weights[name] = tensor;
  std::optional<std::string> guess;
  forEachNode(module.get_method("forward").function(), [&](jit::Node* node) {
    for (const jit::Value* input : node->inputs()) {
      const at::Tensor weight = weights.lookup(attributeName(input).value_or(""));
      if (guess || !weight.defined() || weight.dim() < 2)
        continue;
      const llvm::StringRef kind = node->kind().toUnqualString();
      const auto* type =
          llvm::find_if(kInputTypes, [&](auto& t) { return t.second == weight.scalar_type(); });
      const llvm::StringRef dtype =
          type == kInputTypes.end() ? "f32" : llvm::StringRef(type->first);
      if (kind == "embedding")
        guess = compose("i64[{0},{1}]", batch, length);
      else if (kind == "linear")
        guess = compose("{0}[{1},{2}]", dtype, batch, weight.size(1));
      else if (kind.contains("conv") && weight.dim() == 4)
        guess = compose("{0}[{1},{2},{3},{3}]", dtype, batch, weight.size(1), kImageSide);
    }
  });
  const auto& arguments = module.get_method("forward").function().getSchema().arguments();
  const auto needed = llvm::count_if(arguments, [](auto& a) { return !a.default_value(); });
  if (!guess || needed != 2)
    C10_THROW_ERROR(ValueError, "gradplan: cannot guess what the archive's forward takes. Give "
                                "each input, as in --input 'f32[4,16]'");
  return *guess;
}

void addSources(const jit::Module& module, llvm::MutableArrayRef<Parameter> parameters) {
  llvm::StringMap<Parameter*> byName;
  for (Parameter& parameter : parameters) {
    byName[parameter.name] = &parameter;
    for (const std::string& alias : parameter.aliases)
      byName[alias] = &parameter;
  }
  forEachNode(module.get_method("forward").function(), [&](jit::Node* node) {
    for (const jit::Value* input : node->inputs()) {
      Parameter* parameter = byName.lookup(attributeName(input).value_or(""));
      if (parameter && parameter->source.empty())
        parameter->source = placeOf(node);
    }
  });
}

std::vector<std::string> findDataDependence(const jit::Module& module) {
  std::set<std::string> places;
  forEachNode(module.get_method("forward").function(), [&](jit::Node* node) {
    const llvm::StringRef kind = node->kind().toUnqualString();
    const bool readsValue =
        kind == "Bool" || kind == "item" || kind == "nonzero" || kind == "tolist";
    if (readsValue && node->input(0)->type()->cast<c10::TensorType>())
      places.insert(placeOf(node));
  });
  return {places.begin(), places.end()};
}

} // namespace gradplan
