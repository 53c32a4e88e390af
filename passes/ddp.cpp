// Plays the iteration to a model of DDP's reducer, which takes a gradient as ready at its first
// contribution, and averages when the task in which the last became ready ends.

#include "passes/passes.h"

#include <llvm/ADT/BitVector.h>

namespace gradplan {
namespace {

using Fault = std::pair<DdpFault, std::optional<ParameterId>>;
constexpr Fault kWorks{DdpFault::None, std::nullopt};

llvm::BitVector setOf(const Graph& graph, llvm::ArrayRef<ParameterId> ids) {
  llvm::BitVector set(graph.parameters.size());
  for (const ParameterId id : ids)
    set.set(id);
  return set;
}

class StockReducer {
public:
  /// It expects a contribution for each of `awaited`, and takes all others as ready from the start.
  explicit StockReducer(const llvm::BitVector& awaited)
      : expected_(awaited), awaited_(awaited), missing_(awaited.count()) {}

  Fault play(llvm::ArrayRef<Op> backward) {
    playTask(backward, /*isNested=*/false);
    return fault_;
  }

  std::optional<ParameterId> firstMissing() const {
    return missing_ == 0 ? std::nullopt : std::optional<ParameterId>(awaited_.find_first());
  }

private:
  void playTask(llvm::ArrayRef<Op> ops, bool isNested) {
    bool averagesAtEnd = false;
    for (const Op& op : ops) {
      if (const auto* accumulate = op.as<Accumulate>())
        averagesAtEnd |= markReady(accumulate->parameter, isNested);
      for (const Op& inner : op.body)
        playTask(inner.body, /*isNested=*/true);
    }
    hasAveraged_ |= averagesAtEnd;
  }

  /// Returns whether it was the last.
  bool markReady(ParameterId id, bool isNested) {
    if (!hasAveraged_ && awaited_.test(id)) {
      awaited_.reset(id);
      return --missing_ == 0;
    }
    // One that was taken as unused raises even if it comes late, though only in the next step.
    const DdpFault ifExpected = hasAveraged_ ? DdpFault::Late : DdpFault::Twice;
    const DdpFault otherwise = isNested ? DdpFault::Hidden : DdpFault::Unreached;
    const DdpFault fault = expected_.test(id) ? ifExpected : otherwise;
    if (isSilent(fault_.first) && fault > fault_.first)
      fault_ = {fault, id};
    return false;
  }

  llvm::BitVector expected_;
  llvm::BitVector awaited_;
  size_t missing_;
  bool hasAveraged_ = false;
  Fault fault_ = kWorks;
};

Fault underDefault(const Graph& graph) {
  llvm::BitVector trainable(graph.parameters.size());
  for (ParameterId id = 0; id < trainable.size(); ++id)
    trainable[id] = !graph.parameters[id].frozen;
  StockReducer reducer(trainable);
  const Fault fault = reducer.play(graph.backward);
  return fault == kWorks && reducer.firstMissing() ? Fault{DdpFault::Unused, reducer.firstMissing()}
                                                   : fault;
}

/// The first parameter without a gradient that backward would come to if it used every output.
std::optional<ParameterId> behindUnusedOutput(const Graph& graph, const Forward& forward,
                                              bool onlyInSegments) {
  llvm::BitVector behind = setOf(graph, onlyInSegments ? ParameterIds() : forward.reaches);
  for (const Call& call : forward.calls) {
    for (const ParameterId id : call.reads)
      behind[id] = behind[id] || call.reached;
  }
  if (onlyInSegments)
    behind.reset(setOf(graph, forward.reaches));
  walk(graph.backward, [&](const Op& op, Place) {
    if (const auto* accumulate = op.as<Accumulate>())
      behind.reset(accumulate->parameter);
  });
  return behind.any() ? std::optional<ParameterId>(behind.find_first()) : std::nullopt;
}

// It searches from the last forward's outputs, and runs backward through all of them, used or not.
Fault underFindUnused(const Graph& graph) {
  const Forward& last = graph.forwards.back();
  const Fault fault = StockReducer(setOf(graph, last.reaches)).play(graph.backward);
  const auto hidden = behindUnusedOutput(graph, last, /*onlyInSegments=*/true);
  return isSilent(fault.first) && hidden ? Fault{DdpFault::Hidden, hidden} : fault;
}

// It counts the hooks of its first backward, which alone goes through every output.
Fault underStaticGraph(const Graph& graph) {
  if (!graph.carried.empty())
    return {DdpFault::Accumulation, std::nullopt};
  const Forward& first = graph.forwards.front();
  if (first.differentiated)
    return {DdpFault::Early, std::nullopt};
  const auto counted = behindUnusedOutput(graph, first, /*onlyInSegments=*/false);
  return counted ? Fault{DdpFault::UnusedOutput, counted} : kWorks;
}

} // namespace

void judgeStockDdp(const Graph& graph, Findings& findings) {
  findings.verdicts.clear();
  if (llvm::any_of(graph.forwards, std::mem_fn(&Forward::rewritten)))
    return;
  const auto judge = [&](DdpSetting setting, Fault (*play)(const Graph&)) {
    const auto [fault, parameter] =
        graph.forwards.empty() ? Fault{DdpFault::Unwrapped, std::nullopt} : play(graph);
    findings.verdicts.push_back({setting, fault, parameter});
  };
  judge(DdpSetting::Default, underDefault);
  judge(DdpSetting::FindUnused, underFindUnused);
  judge(DdpSetting::StaticGraph, underStaticGraph);
}

} // namespace gradplan
