#include "planner/ir/text/graph_text.h"

#include "planner/ir/text/profile_text.h"

namespace gradplan {
namespace {

void mapAccumulate(Line line, Accumulate& accumulate) {
  line.parameter(accumulate.parameter).flag("sparse", accumulate.sparse);
}

void mapCall(Line line, Call& call) {
  line.word(call.name, "a name").flag("detached", call.detached).flag("reached", call.reached);
  line.flag("leaks", call.leaks).parameters(call.reads);
}

void mapReads(Body& body, Forward& forward) {
  bool isNoGrad = true;
  if (!body.isReading()) {
    body.parameters("read", forward.reads);
    for (ParameterId id : forward.noGradReads)
      body.add("read").flag("no-grad", isNoGrad).parameter(id);
  } else if (std::optional<Line> line = body.line("read")) {
    line->flag("no-grad", isNoGrad);
    line->parameters(isNoGrad ? forward.noGradReads : forward.reads);
  }
}

void mapForward(Line line, Forward& forward) {
  line.flag("differentiated", forward.differentiated).flag("rewritten", forward.rewritten);
  line.optional("duration", forward.duration, kMaxTime);
  line.optional("first-kernel", forward.firstKernel);
  line.body([&](Body& body) {
    mapReads(body, forward);
    body.each("call", forward.calls, mapCall);
    body.parameters("reach", forward.reaches);
  });
}

/// Null for an op of another kind. Maps what all kinds have.
template <typename Kind>
Kind* mapKind(Line line, llvm::StringRef keyword, Op& op) {
  if (!line.hasKeyword(keyword, op.as<Kind>() != nullptr))
    return nullptr;
  line.field("at", op.start, kMaxTime);
  return line.isReading() ? &op.kind.emplace<Kind>() : std::get_if<Kind>(&op.kind);
}

void mapOp(Line line, Op& op) {
  if (auto* node = mapKind<Node>(line, "node", op)) {
    line.word(node->name, "a name").optional("forward", node->forward);
    line.optional("rows", node->rows).parameters(node->feeds);
  } else if (auto* recompute = mapKind<Recompute>(line, "recompute", op)) {
    line.flag("changes-state", recompute->changesState);
    line.field("duration", recompute->duration, kMaxTime).field("operators", recompute->operators);
    line.optional("saves", recompute->savedBytes, kMaxSegmentBytes);
    line.optional("module", recompute->module).parameters(recompute->reads);
  } else if (auto* accumulate = mapKind<Accumulate>(line, "accumulate", op)) {
    mapAccumulate(line, *accumulate);
  } else if (auto* collective = mapKind<Collective>(line, "collective", op)) {
    line.word(collective->name, "a name");
  } else if (!mapKind<Task>(line, "task", op)) {
    line.rejectKeyword();
  }
  line.body([&](Body& body) { body.each(Body::kAnyKeyword, op.body, mapOp); });
}

void mapGraph(Line file, Graph& graph) {
  bool hasBackward = !file.isReading();
  file.body([&](Body& body) {
    mapModel(body, graph.assumptions, graph.parameters, graph.link);
    body.each("carried", graph.carried, mapAccumulate);
    body.each("forward", graph.forwards, mapForward);
    if (std::optional<Line> line = body.once("backward", hasBackward)) {
      line->field("duration", graph.duration, kMaxTime);
      line->body([&](Body& ops) { ops.each(Body::kAnyKeyword, graph.backward, mapOp); });
    }
    body.optional("profile", graph.profile, mapProfile);
  });
  file.require(hasBackward, "the graph has no 'backward'");
}

} // namespace

std::string print(const Graph& graph) {
  Graph copy = graph; // A mapping also reads, so it takes no constant.
  return printMapped(kGraphFormat, [&](Line file) { mapGraph(file, copy); });
}

llvm::Expected<Graph> parseGraph(llvm::StringRef text) {
  Graph graph;
  if (auto error = readMapped(kGraphFormat, text, [&](Line file) { mapGraph(file, graph); }))
    return error;
  if (auto error = verify(graph))
    return error;
  return graph;
}

} // namespace gradplan
