#include "tests/unit/random_job.h"

#include "passes/pipeline.h"
#include "tests/unit/support.h"

#include <numeric>

namespace gradplan {
namespace {

ParameterIds shuffledIds(Dice& dice, size_t count) {
  ParameterIds ids(count);
  std::iota(ids.begin(), ids.end(), 0);
  dice.shuffle(ids);
  return ids;
}

std::vector<Op> randomTask(Dice& dice, Graph& graph, uint32_t depth, uint32_t& collectives) {
  const auto tick = [&] { return graph.duration += dice.below(500); };
  std::vector<Op> ops;
  for (const ParameterId id : shuffledIds(dice, graph.parameters.size())) {
    if (!dice.oneIn(depth == 0 ? 1 : 2 * depth) || dice.oneIn(5))
      continue;
    Op node{Node{.name = "Backward0", .feeds = {id}}, tick()};
    if (collectives > 0 && dice.oneIn(3)) {
      collectives -= 1;
      node.body.push_back({Collective{"allreduce"}, tick()});
    }
    if (depth < 3 && dice.oneIn(5)) {
      const Microseconds start = tick();
      node.body.push_back({Task{}, start, randomTask(dice, graph, depth + 1, collectives)});
    }
    ops.push_back(std::move(node));
    ops.push_back({Accumulate{id}, tick()});
  }
  return ops;
}

Schedule arbitraryPlan(Dice& dice, const Graph& graph) {
  Schedule plan{{.parameters = graph.parameters}};
  auto& [findings, program] = plan;
  for (const ParameterId id : shuffledIds(dice, graph.parameters.size())) {
    if (dice.oneIn(6))
      continue;
    const uint32_t contributions = dice.below(4);
    findings.completions.push_back({.parameter = id, .contributions = contributions});
    if (dice.oneIn(6))
      continue;
    if (program.buckets.empty() || dice.oneIn(2))
      program.buckets.push_back({.after = findings.collectives += dice.oneIn(4) ? 1 : 0});
    program.buckets.back().operands.push_back({id, contributions});
  }
  reduceTheRestLate(findings, program);
  if (llvm::Error error = verify(plan))
    throw std::runtime_error(llvm::toString(std::move(error)));
  return plan;
}

} // namespace

Graph randomGraph(Dice& dice, size_t parameters, uint32_t collectives) {
  Graph graph{.link = Link{.latency = 1 + dice.below(20), .bandwidth = 1000 + dice.below(100'000)}};
  for (size_t id = 0; id < parameters; ++id)
    graph.parameters.push_back({.name = "p" + std::to_string(id), .shape = {1 + dice.below(4000)}});
  graph.backward = randomTask(dice, graph, 0, collectives);
  for (; collectives > 0; --collectives)
    graph.backward.push_back(
        {Node{.name = "Hook"}, graph.duration, {{Collective{"allreduce"}, graph.duration}}});
  return graph;
}

Schedule randomPlan(Dice& dice, const Graph& graph, uint32_t collectives) {
  const Pipeline pipeline = Pipeline::standard();
  const auto planFrom = [&](Graph trace) {
    trace.parameters = graph.parameters;
    return valueOf(pipeline.decide(valueOf(pipeline.analyze(trace)), {1000 + dice.below(30'000)}));
  };
  switch (dice.below(8)) {
  case 0:
    return {{.parameters = graph.parameters}};
  case 1:
  case 2:
    return arbitraryPlan(dice, graph);
  case 3:
    return planFrom(randomGraph(dice, graph.parameters.size(), dice.below(collectives + 2)));
  default:
    return planFrom(graph);
  }
}

} // namespace gradplan
