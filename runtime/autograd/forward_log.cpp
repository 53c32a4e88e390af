#include "runtime/autograd/forward_log.h"

#include <llvm/ADT/STLExtras.h>

namespace gradplan {
namespace {

/// Forwards that never see a backward, as in an evaluation with gradients on, must not pile up.
constexpr size_t kMaxForwards = 1024;
constexpr size_t kMaxRetained = 16;
constexpr size_t kLongChain = 16;

} // namespace

LoggedForward::LoggedForward(engine::NodeRange nodes, at::TensorList outputs, bool syncs)
    : nodes(nodes), syncs(syncs) {
  for (const at::Tensor& output : outputs) {
    if (!output.defined() || !output.requires_grad())
      continue;
    engine::NodePtr node = torch::autograd::impl::gradient_edge(output).function;
    if (node)
      outputs_.push_back({node.get(), node->sequence_nr(), output.is_leaf() ? node : nullptr});
  }
}

bool LoggedForward::hasOutputIn(const engine::GraphTask& task) const {
  return llvm::any_of(outputs_, [&](const Output& output) {
    return engine::contains(task, output.node) && output.node->sequence_nr() == output.sequence;
  });
}

void ForwardLog::add(LoggedForward forward) {
  // A model that returns one of its parameters returns the same node each time. It speaks for the
  // latest forward only, or an old one would seem to feed every later pass.
  for (const LoggedForward::Output& output : forward.outputs_) {
    if (!output.accumulator)
      continue;
    for (LoggedForward& older : llvm::concat<LoggedForward>(forwards_, retained_))
      std::erase_if(older.outputs_, [&](const auto& other) { return other.node == output.node; });
  }
  forwards_.push_back(std::move(forward));
  if (forwards_.size() > kMaxForwards)
    forwards_.pop_front();
}

std::vector<LoggedForward> ForwardLog::claim(const engine::GraphTask& task, bool thorough) {
  std::vector<bool> feeds;
  llvm::SmallVector<size_t> undecided;
  bool syncs = false;
  for (const LoggedForward& forward : forwards_) {
    feeds.push_back(forward.hasOutputIn(task));
    syncs |= feeds.back() && forward.syncs;
    if (!feeds.back())
      undecided.push_back(feeds.size() - 1);
  }

  // A loss can also hang from a forward's inner nodes: a stashed auxiliary loss, a gradient
  // penalty, or an output in which we could find no tensor.
  if (!undecided.empty() && (thorough || !syncs)) {
    engine::forEachNode(task, [&](const engine::Node& node) {
      for (const size_t i : undecided)
        feeds[i] = feeds[i] || (forwards_[i].nodes.holds(node) && !engine::isCastOfLeaf(node));
    });
  }

  std::vector<LoggedForward> claimed;
  std::deque<LoggedForward> all = std::exchange(forwards_, {});
  for (size_t i = 0; i < all.size(); ++i) {
    if (feeds[i])
      claimed.push_back(std::move(all[i]));
    else
      forwards_.push_back(std::move(all[i]));
  }
  if (engine::retainsGraph(task))
    llvm::append_range(retained_, claimed);
  else
    std::erase_if(retained_,
                  [&](const LoggedForward& forward) { return forward.hasOutputIn(task); });
  while (retained_.size() > kMaxRetained)
    retained_.pop_front();
  return claimed;
}

void ForwardLog::noteUse(const engine::GraphTask& task) {
  for (LoggedForward& forward : forwards_) {
    if (forward.hasOutputIn(task))
      forward.isAccountedFor_ = forward.trace.differentiated = true;
  }
}

size_t ForwardLog::takeLeftovers() {
  return llvm::count_if(forwards_, [](LoggedForward& forward) {
    return !std::exchange(forward.isAccountedFor_, true) && forward.syncs &&
           !forward.outputs_.empty();
  });
}

const Forward* ForwardLog::endOfLongChain() const {
  return forwards_.size() < kLongChain ? nullptr : &forwards_.back().trace;
}

bool ForwardLog::revisits(const engine::GraphTask& task) const {
  return llvm::any_of(retained_,
                      [&](const LoggedForward& forward) { return forward.hasOutputIn(task); });
}

} // namespace gradplan
