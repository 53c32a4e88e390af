#pragma once

#include "planner/ir/graph.h"
#include "planner/ir/text/record.h"

namespace gradplan {

inline constexpr FileFormat kGraphFormat{"graph", 3};

std::string print(const Graph& graph);

/// Parses and verifies.
llvm::Expected<Graph> parseGraph(llvm::StringRef text);

} // namespace gradplan
