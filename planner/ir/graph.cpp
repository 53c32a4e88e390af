#include "planner/ir/graph.h"

#include "planner/ir/error.h"

#include <llvm/ADT/DenseSet.h>

namespace gradplan {
namespace {

class GraphVerifier {
public:
  explicit GraphVerifier(const Graph& graph) : graph_(graph) {}

  llvm::Error run() {
    for (const Accumulate& carried : graph_.carried)
      checkGradient(carried.parameter);
    for (const Forward& forward : graph_.forwards) {
      checkDeclared(forward.reads);
      checkDeclared(forward.noGradReads);
      checkDeclared(forward.reaches);
      for (const Call& call : forward.calls)
        checkDeclared(call.reads);
    }
    checkBody(graph_.backward, nullptr);
    return problem_.empty() ? llvm::Error::success() : makeError("{0}", problem_);
  }

private:
  void fail(std::string problem) {
    if (problem_.empty())
      problem_ = std::move(problem);
  }

  bool checkDeclared(llvm::ArrayRef<ParameterId> ids) {
    const auto* stray = llvm::find_if(ids, [&](auto id) { return id >= graph_.parameters.size(); });
    if (stray != ids.end())
      fail(compose("parameter {0} is not declared", *stray));
    return stray == ids.end();
  }

  bool checkGradient(ParameterId id) {
    if (!checkDeclared(id))
      return false;
    if (graph_.parameters[id].dtype == DType::Opaque)
      fail(compose("opaque parameter '{0}' cannot have a gradient", graph_.parameters[id].name));
    return true;
  }

  void checkBody(llvm::ArrayRef<Op> body, const Op* parent) {
    const bool inNode = parent && parent->as<Node>();
    Microseconds earliest = parent ? parent->start : 0;
    llvm::SmallDenseSet<ParameterId> accumulated;
    for (const Op& op : body) {
      if (op.start < earliest)
        fail(compose("the op at={0} starts before the one above it, at={1}", op.start, earliest));
      if (op.start > graph_.duration)
        fail(
            compose("the op at={0} starts after backward ends, at {1}", op.start, graph_.duration));
      earliest = op.start;

      if (inNode && (op.as<Node>() || op.as<Accumulate>()))
        fail(compose("the op at={0} needs a task between it and the node around it", op.start));
      if (!inNode && !op.as<Node>() && !op.as<Accumulate>())
        fail(compose("the op at={0} can only stand inside a node", op.start));
      if (!op.body.empty() && !op.as<Node>() && !op.as<Task>())
        fail(compose("the op at={0} cannot have a body", op.start));

      checkOperands(op, accumulated);
      checkBody(op.body, &op);
    }
  }

  void checkOperands(const Op& op, llvm::SmallDenseSet<ParameterId>& accumulated) {
    if (const auto* node = op.as<Node>()) {
      checkDeclared(node->feeds);
      if (node->forward && *node->forward >= graph_.forwards.size())
        fail(compose("node {0} names forward {1}, which is missing", node->name, *node->forward));
    } else if (const auto* recompute = op.as<Recompute>()) {
      checkDeclared(recompute->reads);
    } else if (const auto* accumulate = op.as<Accumulate>()) {
      const ParameterId id = accumulate->parameter;
      if (checkGradient(id) && !accumulated.insert(id).second)
        fail(compose("one task accumulates into '{0}' twice", graph_.parameters[id].name));
    }
  }

  const Graph& graph_;
  std::string problem_;
};

} // namespace

void walk(llvm::ArrayRef<Op> ops, llvm::function_ref<void(const Op&, Place)> visit, Place place) {
  for (const Op& op : ops) {
    Place here = place;
    if (const auto* node = op.as<Node>(); node && node->forward)
      here.forward = node->forward;
    visit(op, here);
    here.depth += op.as<Task>() ? 1 : 0;
    walk(op.body, visit, here);
  }
}

llvm::StringRef ownerOf(llvm::StringRef name) {
  return name.contains('.') ? name.rsplit('.').first : "";
}

llvm::StringRef commonModule(llvm::StringRef a, llvm::StringRef b) {
  const size_t same = std::ranges::mismatch(a, b).in1 - a.begin();
  const auto endsThere = [&](llvm::StringRef name) {
    return name.size() == same || name[same] == '.';
  };
  return endsThere(a) && endsThere(b) ? a.take_front(same) : ownerOf(a.take_front(same));
}

llvm::Error verify(const Graph& graph) {
  if (auto error = verify(graph.parameters))
    return error;
  if (auto error = graph.profile ? verify(*graph.profile) : llvm::Error::success())
    return error;
  return GraphVerifier(graph).run();
}

} // namespace gradplan
