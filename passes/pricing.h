#pragma once

#include "planner/ir/graph.h"

// These fit a graph that has a profile to a job, before the analyses read it.

namespace gradplan {

/// The cost model for computation. Tests give their own.
using KernelCost = llvm::function_ref<Microseconds(const Kernel&)>;

/// Gives each kernel a new duration, and moves all of the graph's times to match.
void price(Graph& graph, KernelCost cost);

/// The same with a device's costs, which the graph then names.
void priceFor(Graph& graph, const Device& device);

/// With several micro-batches, the traced one becomes the last of them.
void trainWith(Graph& graph, const Training& training);

} // namespace gradplan
